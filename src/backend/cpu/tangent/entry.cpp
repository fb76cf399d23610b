// The table, and the steps that go row by row.
#include "backend/cpu/tangent/entry.h"

#include "backend/backend.h"
#include "backend/cpu/tangent/softmax.h"
#include "backend/cpu/weights/long_row.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

void finish(const TangentProblem& p, const Strided& sums, const Strided& lse, const Strided& result,
            Call& call) {
  for_each_long_row(p.out_extents(), call, [&](const LongRow& row) {
    Real of_sink = sink_weight(p, row.b, row.head, row.index);
    for (int d = 0; d < p.order && of_sink != 0; ++d) {
      of_sink *= sink_change(p.along[d], row.b, row.head, row.index);
    }
    const Real total = row.entry(lse) += of_sink;
    const int64_t offset = result.offset(row.b, row.head, row.index);
    row.for_each_stretch(sums, p.out, [&](Real* sum, const Real* out, int32_t first, int count) {
      mix_rows(sum, -total, out, 1, sum, count);
      store_rows({sum, 0}, {result, &offset, 1, count, first});
    });
  });
}

void find_deltas(const TangentProblem& p, const Gradients& g, const Strided& out_tangent,
                 Call& call) {
  for_each_long_row(p.out_extents(), call, [&](const LongRow& row) {
    const bool takes_lse = g.lse && row.entry(p.stats, 1) != 0;
    row.entry(p.deltas, 0) = row.dot(p.out, g.out) - (takes_lse ? row.entry(g.lse) : 0);
    row.entry(p.deltas, 1) = row.dot(out_tangent, g.out);
  });
}

void backward(const Problem& problem, const Gradients& gradients, Call& call) {
  attention_backward_tangent(static_cast<const TangentProblem&>(problem), gradients, call);
}

}  // namespace

template <>
TangentKernels kernels() {
  return {add_tangent_terms, finish, find_deltas, backward};
}

}  // namespace attention_grid::cpu::AG_TARGET
