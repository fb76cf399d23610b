#include <type_traits>

#include "backend/portable/policy.h"
#include "problem/sparse/bodies.h"

namespace attention_grid::AG_BACKEND {
namespace {

using namespace sparse;

using Real = std::conditional_t<Policy::kOnHost, double, float>;

template <class Body>
void for_each_token(const Extents& extents, double cost, const Body& body, Call& call) {
  Policy(call).for_each(extents.batch * extents.rows, extents.heads, cost, body);
}

template <class Body>
void for_each_run(const Selection& t, int64_t rows, const Body& body, Call& call) {
  if (t.extents.columns == 0) return;
  Policy(call).for_each(t.extents.batch * rows, t.extents.heads * body.runs.per_head(),
                        200.0 + 10.0 * body.runs.length, body);
}

template <class Key>
Sorted sort(const Extents& extents, int64_t columns, bool has_ids, const Key& key, Call& call) {
  const int64_t rows = extents.batch * extents.heads;
  const Sorted sorted = allocate_sorted(rows, static_cast<int32_t>(columns), has_ids, call);
  Policy(call).sort(rows, static_cast<int32_t>(columns), key, sorted);
  return sorted;
}

void hash(const Hashing& t, Call& call) {
  for_each_token(t.extents, 30.0 * t.extents.columns, FindBucket<Real>{t}, call);
}

void order(const Ordering& t, Call& call) {
  const Sorted sorted = sort(t.extents, t.extents.rows, bool{t.ids}, OrderKey{t}, call);
  for_each_token(t.extents, 50, WriteOrder{t, sorted}, call);
  if (t.counts) {
    Policy(call).for_each(t.extents.batch, t.extents.heads, 10, WriteCount{t, sorted});
  }
}

void pad(const Padding& t, Call& call) { for_each_token(t.extents, 50, PadSlot{t}, call); }

void gather(const Selection& t, Call& call) {
  for_each_run(t, t.count, GatherRun<Policy::kOnHost>{t, Runs<Policy::kOnHost>(t)}, call);
}

void scatter_sums(const Selection& t, Call& call) {
  const Sorted sorted = sort(t.extents, t.count, true, IndexKey{t}, call);
  for_each_run(t, t.extents.rows,
               SumRun<Real, Policy::kOnHost>{t, Runs<Policy::kOnHost>(t), sorted}, call);
}

void merge(const Merging& t, Call& call) {
  const Sorted sorted = sort(t.extents, t.extents.rows, true, PositionKey{t}, call);
  for_each_token(t.extents, 100, WriteSlot{t, sorted}, call);
}

}  // namespace

template <>
Kernels kernels() {
  return {hash, order, pad, gather, scatter_sums, merge};
}

}  // namespace attention_grid::AG_BACKEND
