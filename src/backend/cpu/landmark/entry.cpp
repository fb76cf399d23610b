// Runs the engine under the landmark rule, on tiles that end where blocks do.
#include "backend/cpu/landmark/entry.h"

#include "backend/backend.h"
#include "backend/cpu/landmark/gates.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Calls `cut(slot)` for the end of each tile. A tile holds as many whole blocks as fit. A block
/// that is too long for one is cut into equal pieces.
AG_INLINE void cut_into_tiles(const BlockList& list, const auto& cut) {
  int32_t start = 0;
  for (int32_t block = 0; block <= list.closed; ++block) {
    const Span slots = with_landmark(list, block);
    if (slots.end - start <= kBlock) continue;
    if (start < slots.begin) cut(start = slots.begin);
    const int64_t length = slots.end - slots.begin;
    const auto pieces = ceil_div<int64_t>(length, kBlock);
    for (int64_t piece = 1; pieces > 1 && piece <= pieces; ++piece) {
      cut(start = slots.begin + static_cast<int32_t>(length * piece / pieces));
    }
  }
  if (start < list.keys) cut(list.keys);
}

class LandmarkRule final : public Rule {
 public:
  LandmarkRule(const LandmarkProblem& problem, bool backward, Call& call)
      : problem_(problem), backward_(backward), shared_(problem.plan.spans.batch == 0) {
    const int64_t tables = shared_ ? 1 : problem.batch;
    starts_ = call.allocate<int64_t>(tables + 1);
    starts_[0] = 0;
    for (int64_t b = 0; b < tables; ++b) {
      starts_[b + 1] = starts_[b] + 1;
      cut_into_tiles(problem.blocks(b), [&](int32_t) { ++starts_[b + 1]; });
    }
    cuts_ = call.allocate<int32_t>(starts_[tables]);
    for (int64_t b = 0; b < tables; ++b) {
      int32_t* last = cuts_ + starts_[b];
      *last = 0;
      cut_into_tiles(problem.blocks(b), [&](int32_t slot) { *++last = slot; });
    }
  }

  Blocks blocks(const HeadGroup& head_group, const Reach& reach) const override {
    const int64_t table = shared_ ? 0 : head_group.b;
    const int32_t* cuts = cuts_ + starts_[table];
    const auto tiles = static_cast<int32_t>(starts_[table + 1] - starts_[table] - 1);
    return {cuts,
            first_where({0, tiles}, [&](int32_t tile) { return cuts[tile] >= reach.near.end; })};
  }

  TileRule* for_worker(Arena& arena, int max_panels) const override {
    auto* place = arena.take<Gates>(1);
    const Gates gates(arena, problem_, backward_, max_panels);
    return place == nullptr ? nullptr : ::new (place) Gates(gates);
  }

 private:
  const LandmarkProblem& problem_;
  bool backward_;
  bool shared_;
  int64_t* starts_ = nullptr;  // Of each sequence's cuts.
  int32_t* cuts_ = nullptr;
};

void landmark_attention(const LandmarkProblem& problem, Call& call) {
  attention_under(LandmarkRule(problem, false, call), problem, call);
}

void landmark_attention_backward(const LandmarkProblem& problem, const Gradients& gradients,
                                 Call& call) {
  attention_backward_under(LandmarkRule(problem, true, call), problem, gradients, call);
}

}  // namespace

template <>
LandmarkKernels kernels() {
  return {landmark_attention, landmark_attention_backward, choose_blocks};
}

}  // namespace attention_grid::cpu::AG_TARGET
