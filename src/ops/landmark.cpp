// Checks a call of landmark attention, lays out its blocks and hands it to a back end.
#include "attention_grid/landmark.h"

#include "backend/backend.h"
#include "backend/isa_tag.h"
#include "ops/passes.h"
#include "ops/retrieval.h"
#include "ops/validate.h"
#include "problem/landmark/retrieval.h"

namespace attention_grid {
namespace {

LandmarkProblem validate(const LandmarkInputs& inputs, const LandmarkOutputs& outputs,
                         const Checker& check) {
  return {validate(plain_inputs(inputs), {outputs.out, {}, outputs.stats}, check), 1, {}, {}};
}

LandmarkMarks validate_marks(const LandmarkInputs& inputs, const Problem& problem,
                             const Checker& check) {
  const auto flags = [&](const char* name, const View& view) {
    if (!view) return Strided{};
    return check.broadcast(name, view, kBoolean,
                           {Axis::batch(problem.batch), Axis::column("Nk", problem.plan.keys)}, 1);
  };
  if (inputs.top_k && *inputs.top_k < 1) {
    check.fail("top_k", "be at least 1", std::to_string(*inputs.top_k));
  }
  return {flags("is_mem", inputs.is_mem), flags("key_mask", inputs.key_mask),
          check.within("block_size", inputs.block_size, 2, kMaxLength)};
}

/// The number of blocks to retrieve, or 0 when `top_k` is known to leave none out.
int32_t blocks_to_retrieve(const LandmarkInputs& inputs, const LandmarkProblem& problem,
                           const Checker& check) {
  if (!inputs.top_k) return 0;
  int32_t most = lesser(problem.most_landmarks(), problem.plan.keys / 2);
  if (check.on_host()) {
    int32_t found = 0;
    for (int64_t b = 0; b < problem.batch; ++b) found = greater(found, problem.blocks(b).closed);
    most = lesser(most, found);
  }
  if (*inputs.top_k >= most) return 0;
  check.within("Nq * (top_k + 1)", problem.plan.queries * (*inputs.top_k + 1), 0, kMaxLength);
  return static_cast<int32_t>(*inputs.top_k);
}

}  // namespace

void landmark_attention(const LandmarkInputs& inputs, const LandmarkOutputs& outputs,
                        const Context& context) {
  const Checker check("landmark_attention", inputs.q.device);
  LandmarkProblem p = validate(inputs, outputs, check);
  const LandmarkMarks marks = validate_marks(inputs, p, check);
  if (check.shapes_only() || has_no_queries(p)) return;

  Call call = Backend::begin(context, check.device());
  Backend(call).kernels<landmark::LayoutKernels>().lay_out(marks, p, call);
  if (const int32_t top_k = blocks_to_retrieve(inputs, p, check); top_k > 0) {
    if (p.stats) Backend(call).zero(p.stats, p.stats_extents());
    landmark::retrieve(p, top_k, call);
  } else {
    Backend(call).kernels<LandmarkKernels>(p.q.dtype).forward(p, call);
  }
  tag_isa(p.stats, p.stats_extents(), call);
}

void landmark_attention_backward(const LandmarkInputs& inputs, const LandmarkOutputs& outputs,
                                 const LandmarkGradients& gradients, const Context& context) {
  const Checker check("landmark_attention_backward", inputs.q.device, Checker::Pass::backward);
  LandmarkProblem p = validate(inputs, outputs, check);
  if (!outputs.stats) check.fail("stats", "be the tensor that landmark_attention wrote", "none");
  const LandmarkMarks marks = validate_marks(inputs, p, check);
  const Gradients results = validate_gradients(
      plain_inputs(inputs), {gradients.out, {}, gradients.q, gradients.k, gradients.v, {}, {}, {}},
      p, check);

  Call call = Backend::begin(context, check.device());
  if (has_no_queries(p)) return zero_gradients(p, results, call);
  p.stats = follow_isa(p.stats, p.stats_extents(), call);
  Backend(call).kernels<landmark::LayoutKernels>().lay_out(marks, p, call);
  if (const int32_t top_k = blocks_to_retrieve(inputs, p, check); top_k > 0) {
    return landmark::retrieve_backward(p, top_k, results, call);
  }
  Backend(call).kernels<LandmarkKernels>(p.q.dtype).backward(p, results, call);
}

}  // namespace attention_grid
