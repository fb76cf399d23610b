// Chooses between the two families of attention kernels.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "backend/cuda/backend.h"
#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/softmax.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm80/operands.h"

namespace attention_grid::cuda {
namespace {

/// The Hopper kernels have not yet run on a GPU, so they serve only with ATTENTIONGRID_CUDA=hopper.
bool may_use_hopper(Device device) {
  const char* setting = std::getenv("ATTENTIONGRID_CUDA");
  const std::string_view choice = setting == nullptr ? "" : setting;
  if (choice.empty() || choice == "portable") return false;
  if (choice == "hopper") return limits_of(device).capability == 90;
  throw std::invalid_argument("ATTENTIONGRID_CUDA must be portable or hopper, got '" +
                              std::string(choice) + "'");
}

// Hopper's tensor maps, and the copies of unaligned rows, both end at `plan.keys`.
bool follows_key_map(const Problem& problem) {
  return sm80::is_decoding(problem) && problem.kv.is_stored_as(sm80::kernel_dtype(problem)) &&
         has_aligned_rows(problem.kv.k, problem.head_dim) &&
         has_aligned_rows(problem.kv.v, problem.value_dim);
}

double stats_unit(const Problem& problem) { return scoring_of(problem).unit; }

}  // namespace

void attention(const Problem& problem, Call& call) {
  const DeviceGuard guard(call.device());
  const bool hopper =
      may_use_hopper(call.device()) && !sm80::is_decoding(problem) && sm90::supports(problem);
  (hopper ? sm90::attention : sm80::attention)(problem, call);
}

void attention_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  const DeviceGuard guard(call.device());
  const bool hopper = may_use_hopper(call.device()) && sm90::supports(problem, gradients);
  (hopper ? sm90::attention_backward : sm80::attention_backward)(problem, gradients, call);
}

template <>
AttentionKernels kernels() {
  return {attention, attention_backward, nullptr, stats_unit, false, follows_key_map};
}

}  // namespace attention_grid::cuda
