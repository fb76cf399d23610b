#include "ops/quantize.h"

#include <array>

#include "attention_grid/quantize.h"
#include "backend/backend.h"
#include "core/scratch.h"
#include "problem/quantize/problem.h"

namespace attention_grid {
namespace {

constexpr DTypes kInt8 = {DType::i8};

enum class Direction : uint8_t { to_int8, to_floats };

void convert(const char* op, const KeysAndValues& from, const KeysAndValues& to,
             Direction direction, const Context& context) {
  const Checker check(op, from.k.device);
  const bool to_int8 = direction == Direction::to_int8;
  const Strided k =
      check.input("k", from.k, to_int8 ? kFloats : kInt8,
                  {Axis::batch(), Axis::head("Hkv"), Axis::row("N"), Axis::column("D")});
  const int64_t* shape = from.k.shape;
  const Axis batch = Axis::batch(check.within("the batch size of k", shape[0], 0, kMaxLength));
  const Axis heads =
      Axis::head("Hkv", check.within("the number of heads in k", shape[1], 0, kMaxLength));
  const Axis rows = Axis::row("N", check.within("the length of k", shape[2], 0, kMaxLength));
  check.rows("B * Hkv * N of k", {shape[0], shape[1], shape[2]});
  const Strided v = check.input("v", from.v, {k.dtype}, {batch, heads, rows, Axis::column("Dv")});

  const auto format_of = [&](const char* name, const View& view, bool has_factors) {
    return to_int8 ? Int8Format{int8_channels(name, view.shape[3], check), has_factors}
                   : int8_format(name, view, has_factors, check);
  };
  const Int8Format formats[] = {format_of("k", from.k, true), format_of("v", from.v, false)};
  const auto conversion = [&](const Strided& input, const char* name, const View& view,
                              Int8Format format) -> Int8Conversion {
    const Axis columns = Axis::column("width", to_int8 ? format.bytes() : format.width);
    const Strided output =
        check.output(name, view, to_int8 ? kInt8 : kFloats, {batch, heads, rows, columns});
    return {to_int8 ? input : output,
            to_int8 ? output : input,
            {shape[0], shape[1], shape[2], format.width},
            format};
  };
  const std::array conversions = {conversion(k, "the result for k", to.k, formats[0]),
                                  conversion(v, "the result for v", to.v, formats[1])};
  if (check.shapes_only()) return;
  Call call = Backend::begin(context, check.device());
  const auto kernels = Backend(call).kernels<QuantizeKernels>();
  for (const Int8Conversion& c : conversions) {
    (to_int8 ? kernels.quantize : kernels.dequantize)(c, call);
  }
}

}  // namespace

int32_t int8_channels(const char* name, int64_t width, const Checker& check) {
  if (width % Int8Format::kMultiple != 0 || width > kMaxHeadDim) {
    check.fail(name,
               "have a head dimension that is a multiple of 8 and at most " +
                   std::to_string(kMaxHeadDim) + " for int8 keys and values",
               std::to_string(width));
  }
  return static_cast<int32_t>(width);
}

Int8Format int8_format(const char* name, const View& int8, bool has_factors, const Checker& check) {
  const Int8Format unit = {Int8Format::kMultiple, has_factors};
  const int64_t units =
      clamped<int64_t>(int8.shape[3] / unit.scale_byte(), 0, kMaxHeadDim / Int8Format::kMultiple);
  const Int8Format format = {static_cast<int32_t>(units) * unit.width, has_factors};
  if (format.bytes() != int8.shape[3]) {
    check.fail(name, "have rows as quantize_kv makes them", "shape " + describe_shape(int8));
  }
  return format;
}

void widen_keys_and_values(Problem& problem, Call& call) {
  const auto widen = [&](Strided& rows, Int8Format format) {
    const Extents extents = {problem.batch, problem.kv_heads, problem.plan.keys, format.width};
    const Strided floats = allocate_tensor(problem.q.dtype, extents, call);
    Backend(call).kernels<QuantizeKernels>().dequantize({floats, rows, extents, format}, call);
    rows = floats;
  };
  widen(problem.kv.k, Int8Format::of_keys(problem.head_dim));
  widen(problem.kv.v, Int8Format::of_values(problem.value_dim));
}

void quantize_kv(const KeysAndValues& floats, const KeysAndValues& int8, const Context& context) {
  convert("quantize_kv", floats, int8, Direction::to_int8, context);
}

void dequantize_kv(const KeysAndValues& int8, const KeysAndValues& floats, const Context& context) {
  convert("dequantize_kv", int8, floats, Direction::to_floats, context);
}

}  // namespace attention_grid
