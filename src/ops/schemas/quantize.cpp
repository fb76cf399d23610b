#include "attention_grid/quantize.h"

#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

Shape rows_like(const Input& x, DType dtype, const Size& width) {
  return {dtype, {x[0], x[1], x[2], width}};
}

const Definition kQuantize("quantize_kv", [](Op& op) {
  KeysAndValues floats, int8;
  const Input k = op.input("k", floats.k, 4);
  const Input v = op.input("v", floats.v, 4);
  op.result("int8_k", int8.k, rows_like(k, DType::i8, k[3] + k[3] / 8 + int8_key_width(0)));
  op.result("int8_v", int8.v, rows_like(v, DType::i8, v[3] + int8_value_width(0)));
  op.run([&](const Context& context) { quantize_kv(floats, int8, context); });
});

const Definition kDequantize("dequantize_kv", [](Op& op) {
  KeysAndValues int8, floats;
  const Input k = op.input("k", int8.k, 4);
  const Input v = op.input("v", int8.v, 4);
  op.result("float_k", floats.k, rows_like(k, DType::f32, k[3] / 9 * 8));
  op.result("float_v", floats.v, rows_like(v, DType::f32, v[3] - int8_value_width(0)));
  op.run([&](const Context& context) { dequantize_kv(int8, floats, context); });
});

}  // namespace
}  // namespace attention_grid::schema
