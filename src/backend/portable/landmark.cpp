#include "backend/portable/policy.h"
#include "problem/landmark/entries.h"
#include "problem/landmark/layout.h"

namespace attention_grid::AG_BACKEND {
namespace {

using namespace attention_grid::landmark;

void list_entries(const Entries& entries, Call& call) {
  const LandmarkProblem& p = entries.problem;
  Policy policy(call);
  if (entries.by_block.columns != nullptr) {
    policy.sort(p.batch * p.heads, entries.per_head(), ByBlock{entries}, entries.by_block);
  }
  policy.for_each(p.batch * p.heads, entries.per_head(), 300, WriteEntrySpans{entries});
  const Extents queries = {p.batch, p.heads, p.plan.queries, p.head_dim};
  for_each_chunk<RepeatQuery>(p.q.dtype, queries, 500.0 * entries.per_query(), call, entries,
                              queries);
}

void gather_gradients(const Entries& entries, const Strided& of_entries, const void* of_logits,
                      const Gradients& gradients, Call& call) {
  const LandmarkProblem& p = entries.problem;
  const Extents queries = {p.batch, p.heads, p.plan.queries, p.head_dim};
  const Extents blocks = {p.batch, p.kv_heads, p.most_landmarks(), p.head_dim};
  Policy policy(call);
  with_dtype(p.q.dtype, [&]<DType kDType>() {
    using RowChunk = Chunk<kDType, Policy::kOnHost>;
    using Real = RealFor<kDType>;
    const auto terms = [&](const Strided& result, const Extents& extents) {
      return GradientTerms<Real>{
          entries, of_entries, static_cast<const Real*>(of_logits), static_cast<Real>(p.mods.scale),
          result,  extents};
    };
    const double cost = 1000.0 * entries.per_query();
    policy.for_each(queries.row_count(), RowChunk::per_row(queries), cost,
                    SumQueryGradient<RowChunk>{terms(gradients.q, queries)});
    policy.for_each(blocks.row_count(), RowChunk::per_row(blocks), cost * p.period,
                    SumLandmarkGradient<RowChunk>{terms(gradients.k, blocks)});
  });
}

}  // namespace

template <>
LayoutKernels kernels() {
  return {lay_out_blocks<Policy>, list_entries, gather_gradients};
}

}  // namespace attention_grid::AG_BACKEND
