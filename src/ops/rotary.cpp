#include "attention_grid/rotary.h"

#include <cmath>
#include <numbers>

#include "backend/backend.h"
#include "core/check.h"
#include "problem/rotary/rotation.h"

namespace attention_grid {
namespace {

AngleTables read_tables(const Rotary& rotary, const Rotation& r, const Checker& check) {
  const DTypes single = {DType::f32};
  const DTypes either = {DType::f32, r.x.dtype};
  const DTypes dtypes = r.x.dtype == DType::f32 ? single : either;
  const View& view = rotary.cosines;
  AngleTables tables;
  tables.cosines =
      check.input("cosines", view, dtypes, {Axis::row("positions"), Axis::column("pairs")});
  tables.rows = check.within("the number of rows in cosines", view.shape[0], 1, kMaxLength);
  const int32_t pairs = check.within("the number of columns in cosines", view.shape[1], 0,
                                     static_cast<int32_t>(r.extents.columns / 2));
  tables.sines = check.input("sines", rotary.sines, dtypes,
                             {Axis::row("positions", tables.rows), Axis::column("pairs", pairs)});
  if (rotary.scaling.factor != 1 || rotary.scaling.magnitude != 1) {
    check.fail("scaling", "be left out beside tables", "a factor or a magnitude");
  }
  if (rotary.rotary_dim) check.within("rotary_dim", *rotary.rotary_dim, 2 * pairs, 2 * pairs);
  const bool is_empty = r.extents.heads == 0 || r.extents.columns == 0;
  const int64_t sequences = r.positions ? r.extents.batch : lesser<int64_t>(r.extents.batch, 1);
  for (int64_t b = 0; !is_empty && (check.on_host() || !r.positions) && b < sequences; ++b) {
    for (int64_t i = 0; i < r.extents.rows; ++i) {
      check.within("each of positions, as a row of the tables,",
                   static_cast<int64_t>(r.position<double>(b, i).whole), 0,
                   static_cast<int32_t>(tables.rows - 1));
    }
  }
  return tables;
}

void check_scaling(const RotaryScaling& scaling, const Checker& check) {
  if (!(scaling.factor >= 1 && std::isfinite(scaling.factor))) {
    check.fail("factor", "be finite and at least 1", scaling.factor);
  }
  const double width = scaling.ramp_end - scaling.ramp_start;
  if (!(width > 0 && std::isfinite(width))) {
    check.fail("ramp_end", "be finite and after ramp_start", scaling.ramp_end);
  }
  if (!std::isfinite(scaling.magnitude)) check.fail("magnitude", "be finite", scaling.magnitude);
}

/// What the frequency of a pair is multiplied by.
double slowing(const RotaryScaling& scaling, int32_t pair) {
  if (scaling.factor == 1) return 1;
  const double ramp =
      clamped((pair - scaling.ramp_start) / (scaling.ramp_end - scaling.ramp_start), 0.0, 1.0);
  return 1 - ramp + ramp / scaling.factor;
}

Rotation read_rotation(const Rotary& rotary, const View& x, const View& out, const Checker& check) {
  Rotation r;
  r.x = check.input("x", x, kFloats,
                    {Axis::batch(), Axis::head("H"), Axis::row("N"), Axis::column("D")});
  r.extents = {x.shape[0], x.shape[1], x.shape[2], x.shape[3]};
  check.within("the batch size of x", x.shape[0], 0, kMaxLength);
  check.within("the number of heads in x", x.shape[1], 0, kMaxLength);
  check.within("the length of x", x.shape[2], 0, kMaxLength);
  const int32_t head_dim = check.within("the head dimension of x", x.shape[3], 0, kMaxRotaryDim);
  const Axis batch = Axis::batch(x.shape[0]);
  const Axis rows = Axis::row("N", x.shape[2]);
  r.out = check.output_in_place(
      "out", out, {x.dtype},
      {batch, Axis::head("H", x.shape[1]), rows, Axis::column("D", head_dim)});
  if (rotary.positions) {
    const DTypes numbers = {DType::i32, DType::i64,  DType::f32,
                            DType::f64, DType::bf16, DType::f16};
    r.positions = check.broadcast("positions", rotary.positions,
                                  rotary.cosines ? kIntegers : numbers, {batch, rows}, 1);
    r.has_fractions = r.positions.dtype != DType::i32 && r.positions.dtype != DType::i64;
  }
  r.offset = rotary.offset;
  if (rotary.cosines || rotary.sines) r.tables = read_tables(rotary, r, check);
  const int64_t usual = rotary.cosines ? 2 * rotary.cosines.shape[1] : head_dim;
  const int32_t rotated =
      check.within("rotary_dim", rotary.rotary_dim.value_or(usual), 0, head_dim);
  if (rotated % 2 != 0) {
    check.fail("rotary_dim (the head dimension of x by default)", "be even", rotated);
  }
  if (!(rotary.base >= 1 && std::isfinite(rotary.base))) {
    check.fail("base", "be finite and at least 1", rotary.base);
  }
  check_scaling(rotary.scaling, check);
  r.magnitude = rotary.scaling.magnitude;
  check.refuse_f64_on_cuda("x", x);
  r.pairs = rotated / 2;
  r.interleaved = rotary.interleaved;
  for (int32_t pair = 0; pair < r.pairs; ++pair) {
    const double radians = std::pow(rotary.base, -static_cast<double>(pair) / r.pairs);
    r.steps[pair] =
        static_cast<Phase>(radians * slowing(rotary.scaling, pair) / std::numbers::pi * 0x1p63);
  }
  return r;
}

void rotate(const Rotation& r, Device device, const Context& context) {
  const Extents& e = r.extents;
  if (device == kShapesOnly) return;
  if (e.batch == 0 || e.heads == 0 || e.rows == 0 || e.columns == 0) return;
  Call call = Backend::begin(context, device);
  Backend(call).kernels<RotaryKernels>(r.x.dtype).rotate(r, call);
}

}  // namespace

void rotary_embedding(const Rotary& rotary, const View& x, const View& out,
                      const Context& context) {
  rotate(read_rotation(rotary, x, out, {"rotary_embedding", x.device}), x.device, context);
}

// The transpose of a rotation turns the other way.
void rotary_embedding_backward(const Rotary& rotary, const View& grad_out, const View& grad_x,
                               const Context& context) {
  const Device device = grad_out.device;
  Rotation r = read_rotation(rotary, grad_out, grad_x, {"rotary_embedding_backward", device});
  for (Phase& step : r.steps) step = -step;
  r.tables.reversed = true;
  rotate(r, device, context);
}

}  // namespace attention_grid
