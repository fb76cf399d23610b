// to_dense and density.
#include <algorithm>
#include <bit>
#include <vector>

#include "backend/backend.h"
#include "ops/planner.h"

namespace attention_grid {
namespace {

Planner planner_for(const Pattern& pattern, Extents scores, const Checker& check) {
  check.within("the batch size", scores.batch, 0, kMaxLength);
  check.within("the number of heads", scores.heads, 0, kMaxLength);
  check.within("the number of queries", scores.rows, 0, kMaxLength);
  check.within("the number of keys", scores.columns, 0, kMaxLength);
  check.rows("B * H * max(Nq, Nk)",
             {scores.batch, scores.heads, greater(scores.rows, scores.columns)});
  AttentionInputs inputs;
  inputs.pattern = pattern;
  return {inputs, scores, check};
}

// The keys that a query slot sees in `plan` and in none of the `earlier` branches.
int64_t count_new_keys(Plan plan, const std::vector<MaskProgram>& earlier, int64_t b, int64_t h,
                       int32_t slot) {
  const RowSpans spans = plan.row_spans(b, h, slot);
  const Query query = query_in_row(plan, b, h, plan.query_row(b, h, slot));
  plan.key_rows.data += int64_t{slot} * plan.selection.list_length;
  int64_t count = 0;
  for (const Span span : {spans.fixed, spans.near}) {
    if (span.empty()) continue;
    if (!plan.cells && earlier.empty()) {
      count += span.end - span.begin;
      continue;
    }
    for (int32_t first = span.begin / kCell * kCell; first < span.end; first += kCell) {
      uint64_t bits = span_bits(span, {first, first + kCell});
      if (plan.cells) bits &= plan.row_bits(b, h, slot, first / kCell);
      for (const MaskProgram& branch : earlier) {
        for (uint64_t left = bits; left != 0; left &= left - 1) {
          const int32_t key = plan.key_row(b, h, first + lowest_bit(left));
          bits &= ~(branch.bits(query, {key, key + 1}) << lowest_bit(left));
        }
      }
      count += std::popcount(bits);
    }
  }
  return count;
}

}  // namespace

void to_dense(const Pattern& pattern, const View& visible, const Context& context) {
  const Checker check("to_dense", visible.device);
  const Strided target =
      check.output("visible", visible, {DType::boolean, DType::f32, DType::f64},
                   {Axis::batch(), Axis::head("H"), Axis::row("Nq"), Axis::column("Nk")});
  check.within("each axis of visible", *std::max_element(visible.shape, visible.shape + 4), 0,
               kMaxLength);
  const Planner planner = planner_for(
      pattern, {visible.shape[0], visible.shape[1], visible.shape[2], visible.shape[3]}, check);
  if (check.shapes_only()) return;
  Call call = Backend::begin(context, check.device());
  planner.write_dense(target, call);
}

double density(const Pattern& pattern, int64_t queries, int64_t keys, int64_t batch, int64_t heads,
               const Context& context) {
  const Planner planner = planner_for(pattern, {batch, heads, queries, keys}, {"density", {}});
  if (batch == 0 || heads == 0 || queries == 0 || keys == 0) return 0;
  Call call = Backend::begin(context, {});
  std::vector<MaskProgram> earlier;
  double visible = 0;
  for (int pass = 0; pass < planner.passes(); ++pass) {
    const Call::Scope scope(call);
    const Plan plan = planner.plan(pass, call, INT32_MAX);
    const int32_t slots = plan.queries * (plan.selection.choices + 1);
    for (int64_t table = 0; table < batch * heads; ++table) {
      for (int32_t slot = 0; slot < slots; ++slot) {
        visible +=
            static_cast<double>(count_new_keys(plan, earlier, table / heads, table % heads, slot));
      }
    }
    earlier.push_back(planner.definition(pass));
  }
  return visible / static_cast<double>(batch * heads) / static_cast<double>(queries * keys);
}

}  // namespace attention_grid
