#include "backend/cpu/aft/gather.h"

namespace attention_grid::cpu::AG_TARGET::aft {

Carries::Carries(const Tiling& tiling, Call& call)
    : tiling_(tiling),
      vectors_(ceil_div(tiling.channels, kLanes)),
      boundaries_(ceil_div(tiling.p.length, tiling.granule) + 1) {
  if (tiling.shared) {
    shared_.stride = tile_stride(2 * tiling.width);
    shared_.data = call.allocate<Real>(tiling.blocks * (tiling.p.length + 1) * shared_.stride);
  }
  if (tiling.whole) return;
  const int64_t count = tiling.blocks * boundaries_ * vectors_;
  after_ = call.allocate<Sums>(count);
  // With sources on one side only, the sums are scanned where they lie.
  before_ =
      tiling.reach.sees_before && tiling.reach.sees_after ? call.allocate<Sums>(count) : after_;
}

void Carries::scan(Block block) const {
  [[maybe_unused]] const FlushToZero flush;
  const Exponential exp;
  const int used = ceil_div(block.channels, kLanes);
  const int64_t last = (boundaries_ - 1) * vectors_;
  Sums* const before = at(before_, block, 0);
  Sums* const after = at(after_, block, 0);
  for (int v = 0; v < used; ++v) after[last + v] = no_sums();
  if (tiling_.reach.sees_before) {
    // The last boundary holds the running sums.
    for (int v = 0; v < used; ++v) before[last + v] = no_sums();
    for (int64_t i = 0; i < last; i += vectors_) {
      for (int v = 0; v < used; ++v) {
        const Sums own = after[i + v];
        before[i + v] = before[last + v];
        before[last + v].add(own, exp);
      }
    }
  }
  for (int64_t i = last - vectors_; tiling_.reach.sees_after && i >= 0; i -= vectors_) {
    for (int v = 0; v < used; ++v) after[i + v].add(after[i + vectors_ + v], exp);
  }
}

void Carries::outside(Block block, Tokens window, Sums* sums) const {
  if (tiling_.whole) {
    for (int v = 0; v * kLanes < block.channels; ++v) sums[v] = no_sums();
    return;
  }
  const Exponential exp;
  const Sums* before = at(before_, block, window.begin);
  const Sums* after = at(after_, block, window.end);
  for (int v = 0; v * kLanes < block.channels; ++v) {
    sums[v] = tiling_.reach.sees_before ? before[v] : no_sums();
    if (tiling_.reach.sees_after) sums[v].add(after[v], exp);
  }
}

Vec weights_of(const AftProblem& p, Block block, int c, int32_t t, int32_t j) {
  if (p.causal && j > t) return splat(-kInfinity);
  const AftPlace place = p.place(t, j);
  if (!place.near) return Vec{};
  const Real* first = p.weights.at<Real>(block.b, 0, place.row, place.column);
  if (p.form != AftForm::kernel) return splat(*first);
  Real lanes[kLanes] = {};
  for (int lane = 0; lane < lesser(kLanes, block.channels - c); ++lane) {
    lanes[lane] = first[(block.first + c + lane) / p.head_width * p.weights.head];
  }
  return load(lanes);
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
