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
  const Exponential exp;
  const int used = ceil_div(block.channels, kLanes);
  const int64_t last = (boundaries_ - 1) * vectors_;
  Sums* const after = at(after_, block, 0);
  // Gives each boundary of `to` the sums of the granules that have been passed.
  const auto sweep = [&](Sums* to, bool forward) {
    constexpr int kAtOnce = 8;
    for (int first = 0; first < used; first += kAtOnce) {
      const int count = lesser(kAtOnce, used - first);
      AftLongSums<Vec> running[kAtOnce];
      for (int v = 0; v < count; ++v) running[v] = {no_sums()};
      for (int64_t step = 0; step < last; step += vectors_) {
        const int64_t i = first + (forward ? step : last - vectors_ - step);
        for (int v = 0; v < count; ++v) {
          const Sums passed = running[v].sums;
          running[v].add(after[i + v], exp);
          to[i + v] = forward ? passed : running[v].sums;
        }
      }
      for (int v = 0; v < count; ++v) to[last + first + v] = forward ? running[v].sums : no_sums();
    }
  };
  if (tiling_.reach.sees_before) sweep(at(before_, block, 0), true);
  if (tiling_.reach.sees_after) sweep(after, false);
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
    lanes[lane] = first[(block.first + c + lane) / p.head_dim * p.weights.head];
  }
  return load(lanes);
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
