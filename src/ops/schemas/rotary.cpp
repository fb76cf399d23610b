#include "attention_grid/rotary.h"

#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

/// Each kind is an op of its own, so that a plain call reads no argument of the others.
enum class Angles : std::uint8_t { formula, scaled, tables };

template <Angles kAngles>
void describe(Op& op) {
  Rotary rotary;
  View x, out, grad_x, grad_out;
  const Input rows = op.input("x", x, grad_x, 4, kUnsaved);
  op.input("positions", rotary.positions, 2, kOptional);
  op.size_option("offset", rotary.offset);
  if constexpr (kAngles == Angles::tables) {
    op.input("cosines", rotary.cosines, 0, kOptional);
    op.input("sines", rotary.sines, 0, kOptional);
  } else {
    op.size_option("rotary_dim", rotary.rotary_dim.emplace());
    op.option("base", rotary.base);
  }
  if constexpr (kAngles == Angles::scaled) {
    op.option("factor", rotary.scaling.factor);
    op.option("ramp_start", rotary.scaling.ramp_start);
    op.option("ramp_end", rotary.scaling.ramp_end);
    op.option("magnitude", rotary.scaling.magnitude);
  }
  op.option("interleaved", rotary.interleaved);
  op.result("out", out, grad_out, rows.like(), kUnsaved);
  op.run(
      [&](const Context& context) { rotary_embedding(rotary, x, out, context); },
      [&](const Context& context) { rotary_embedding_backward(rotary, grad_out, grad_x, context); },
      [&](const Context& context) {
        rotary_embedding(rotary, op.directions()[0].at(0), grad_out, context);
      });
}

const Definition kByFormula("rotary_embedding", describe<Angles::formula>);
const Definition kScaled("rotary_scaled", describe<Angles::scaled>);
const Definition kByTables("rotary_by_tables", describe<Angles::tables>);

}  // namespace
}  // namespace attention_grid::schema
