// Scores the past landmarks of each query, and keeps the best.
#include "backend/cuda/backend.h"
#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/softmax.h"
#include "backend/cuda/ptx/warp.h"
#include "backend/cuda/runtime.h"

namespace attention_grid::cuda {
namespace {

/// A warp for each query and head, and a lane for each of 32 landmarks at a time.
struct ChooseBlocks {
  LandmarkProblem p;
  Choices choices;
  float scale;

  AG_DEVICE float logit(int64_t b, int32_t h, int32_t query, int32_t slot) const {
    const int32_t key = p.plan.key_row(b, 0, slot);
    return scale * dot_of_chunks(p.q, p.q.offset(b, h, query), p.kv.k,
                                 p.kv.k.offset(b, h / p.group(), key), p.head_dim, 0, 1);
  }

  AG_DEVICE void operator()(int64_t thread) const {
    int64_t b = thread / 32;
    const int32_t top_k = choices.top_k;
    int32_t* blocks = choices.blocks + b * top_k;
    float* logits = static_cast<float*>(choices.logits) + b * top_k;
    const int32_t query = take_axis(b, p.plan.queries);
    const int32_t h = take_axis(b, p.heads);
    for (int32_t i = ptx::lane(); i < top_k; i += 32) {
      blocks[i] = Choices::kNoBlock;
      logits[i] = -kInfinity;
    }

    const BlockList list = p.blocks(b);
    const int32_t past = list.block_of(p.span_end(b, query));
    for (int32_t first = 0; first < past; first += 32) {
      const int32_t block = first + ptx::lane();
      const Span tokens = block < past ? list.tokens(block) : Span{};
      const float own = tokens.empty() ? -kInfinity : logit(b, h, query, tokens.end);
      ptx::sync_warp();
      uint32_t lanes = ptx::ballot(displaces(own, logits[top_k - 1]));
      for (; lanes != 0; lanes &= lanes - 1) {
        ptx::sync_warp();
        if (ptx::lane() == __ffs(static_cast<int>(lanes)) - 1)
          offer(block, own, blocks, logits, top_k);
      }
    }
  }
};

void choose_blocks(const LandmarkProblem& problem, const Choices& choices, Call& call) {
  const DeviceGuard guard(call.device());
  for_each(problem.batch * problem.heads * problem.plan.queries * 32, call,
           ChooseBlocks{problem, choices, static_cast<float>(problem.mods.scale)});
}

}  // namespace

template <>
LandmarkKernels kernels() {
  return {landmark_attention, landmark_attention_backward, choose_blocks};
}

}  // namespace attention_grid::cuda
