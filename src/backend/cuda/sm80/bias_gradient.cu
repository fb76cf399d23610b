#include <bit>

#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/gradient_passes.h"
#include "backend/cuda/common/pack.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm80/bias_gradient.h"
#include "core/scratch.h"

namespace attention_grid::cuda::sm80 {
namespace {

int64_t size_of(const Extents& e) { return e.batch * e.heads * e.rows * e.columns; }

Extents bias_extents(const Problem& p, const Strided& bias) {
  return {bias.batch != 0 ? p.batch : 1, bias.head != 0 ? p.heads : 1,
          bias.row != 0 ? p.plan.queries : 1,
          bias.column != 0 ? p.plan.keys : lesser(p.plan.keys, 1)};
}

Extents relative_extents(const Problem& p) {
  return {1, p.heads, 1, 2 * int64_t{p.mods.radius} + 1};
}

GradientSum integer_sums(const Extents& e, int64_t terms, Call& call) {
  const Strided sums = allocate_tensor(DType::i64, e, call);
  clear(sums.data, size_of(e) * sizeof(int64_t), call);
  return {sums, allocate_zeros<uint32_t>(1, call),
          static_cast<int32_t>(std::bit_width(static_cast<uint64_t>(terms)))};
}

struct AddIntegers {
  GradientSum from;
  Strided to;
  Extents extents;

  AG_DEVICE void operator()(int64_t index) const {
    const auto sum = static_cast<float>(static_cast<const int64_t*>(from.sums.data)[index]);
    const int32_t column = take_axis(index, extents.columns);
    const int32_t row = take_axis(index, extents.rows);
    const int32_t h = take_axis(index, extents.heads);
    const bool finite = *from.largest < 0x7F800000;
    *to.at<float>(index, h, row, column) += finite ? ldexpf(sum, -from.exponent()) : NAN;
  }
};

}  // namespace

BiasGradients begin_bias_gradients(const Problem& problem, const Gradients& gradients, Call& call) {
  const Extents bias = bias_extents(problem, gradients.bias);
  const int64_t pairs_per_head = problem.batch * problem.plan.queries * problem.plan.keys;
  const int64_t bias_terms = pairs_per_head * problem.heads / greater<int64_t>(size_of(bias), 1);
  const bool sums_sinks = sums_sinks_over_keys(problem, gradients);
  const bool shares_sums =
      sums_sinks || gradients.relative_bias || (gradients.bias && bias_terms > 1);

  BiasGradients sums;
  if (call.deterministic() && shares_sums) sums.summing = Summing::measure;
  const auto begin = [&](const Strided& gradient, const Extents& extents, int64_t terms) {
    return sums.summing == Summing::measure ? integer_sums(extents, terms, call)
                                            : GradientSum{gradient};
  };
  if (gradients.bias) {
    sum_heads({}, 0, gradients.bias, bias, call);
    sums.bias = begin(gradients.bias, bias, bias_terms);
  }
  if (gradients.relative_bias) {
    sum_heads({}, 0, gradients.relative_bias, relative_extents(problem), call);
    sums.relative = begin(gradients.relative_bias, relative_extents(problem), pairs_per_head);
  }
  if (sums_sinks) sums.sinks = begin(gradients.sinks, {1, problem.heads}, pairs_per_head);
  return sums;
}

void end_bias_gradients(const Problem& problem, const Gradients& gradients,
                        const BiasGradients& sums, Call& call) {
  const auto convert = [&](const GradientSum& from, const Strided& to, const Extents& extents) {
    if (from.sums) for_each(size_of(extents), call, AddIntegers{from, to, extents});
  };
  convert(sums.bias, gradients.bias, bias_extents(problem, gradients.bias));
  convert(sums.relative, gradients.relative_bias, relative_extents(problem));
  convert(sums.sinks, gradients.sinks, {1, problem.heads});
}

}  // namespace attention_grid::cuda::sm80
