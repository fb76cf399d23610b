// PortableOps for one policy. Each back end includes this in one translation unit.
#pragma once

#include "backend/ops.h"
#include "core/policy.h"
#include "plan/build.h"
#include "problem/attention/weight_gradients.h"
#include "problem/elementwise.h"
#include "problem/landmark/ops_on.h"
#include "problem/merge/rows.h"
#include "problem/rotary/rotate.h"
#include "problem/routing/route_on.h"
#include "problem/sparse/ops_on.h"

namespace attention_grid {

template <class Policy>
class PortableOpsOn final : public PortableOps {
 public:
  void rotate(const Rotation& rotation, Call& call) const override {
    rotate_on<Policy>(rotation, call);
  }

  void route(const Routing& routing, Call& call) const override {
    routing::route_on<Policy>(routing, call);
  }

  void copy_pages(const paged::Copy& copy, Call& call) const override {
    paged::copy_on<Policy>(copy, call);
  }

  void map_pages(const paged::MapKeys& map, int64_t tables, Call& call) const override {
    paged::map_on<Policy>(map, tables, call);
  }

  const landmark::Ops& landmark_ops() const override {
    static const landmark::OpsOn<Policy> ops;
    return ops;
  }

  const sparse::Ops& sparse_ops() const override {
    static const sparse::OpsOn<Policy> ops;
    return ops;
  }

  void fill(const Strided& tensor, Extents extents, double value, Call& call) const override {
    with_dtype(tensor.dtype, [&]<DType kDType>() {
      using RowChunk = Chunk<kDType, Policy::kOnHost>;
      Policy(call).for_each(extents.row_count(), RowChunk::per_row(extents), 500,
                            Fill<RowChunk>{tensor, extents, value});
    });
  }

  void add(const Strided& sum, const Strided& term, Extents extents, Call& call) const override {
    if (sum.dtype != term.dtype) {
      return Policy(call).for_each(extents.row_count(), extents.columns, 100,
                                   AddWidened{sum, term, extents});
    }
    with_dtype(sum.dtype, [&]<DType kDType>() {
      using RowChunk = Chunk<kDType, Policy::kOnHost>;
      Policy(call).for_each(extents.row_count(), RowChunk::per_row(extents), 1000,
                            Add<RowChunk>{sum, term, extents});
    });
  }

  const int32_t* clamp_lengths(const Strided& lengths, int64_t batch, int32_t keys,
                               Call& call) const override {
    auto* result = call.allocate<int32_t>(batch);
    Policy(call).for_each(1, batch, 10, ClampLengths{lengths, keys, result});
    return result;
  }

  Plan build(const PlanSpec& spec, Call& call) const override {
    return build_plan<Policy>(spec, call);
  }

  void write_dense(const WriteDense& branch, Call& call) const override {
    Policy(call).for_each(branch.extents.row_count(), ceil_div(branch.band.keys, kCell), 2000,
                          branch);
  }

  void weights(const Problem& problem, Call& call) const override {
    const int64_t rows = problem.batch * problem.heads * problem.plan.queries;
    with_weights_dtype(problem, [&]<DType kDType>() {
      Policy policy(call);
      policy.for_each(rows, problem.plan.keys, 1000, WriteLogits<kDType>{problem});
      policy.for_each_team(rows, problem.plan.keys, 200.0 * problem.plan.keys,
                           NormaliseLogits<RealFor<kDType>>{problem});
    });
  }

  void weights_backward(const Problem& problem, const Gradients& gradients,
                        Call& call) const override {
    with_weights_dtype(problem, [&]<DType kDType>() {
      differentiate_weights<Policy, kDType>(problem, gradients, call);
    });
  }

  void merge(const Merge& merge, const MergePart& result, const Strided& lse,
             Call& call) const override {
    merge_rows<Policy>(merge, result, lse, call);
  }

  void merge_backward(const Merge& merge, const MergePart& gradient, const MergePart* results,
                      Call& call) const override {
    merge_rows_backward<Policy>(merge, gradient, results, call);
  }

 private:
  /// On the CPU, the engine takes the other dtypes.
  template <class Function>
  static void with_weights_dtype(const Problem& problem, const Function& function) {
    if constexpr (Policy::kOnHost) {
      function.template operator()<DType::f64>();
    } else {
      with_dtype(problem.q.dtype, function);
    }
  }
};

}  // namespace attention_grid
