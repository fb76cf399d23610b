// Sums each granule's sources, and scans the sums along the sequence.
#include "backend/cuda/aft/sources.h"

namespace attention_grid::cuda::aft {
namespace {

template <bool kBackward>
struct Summarise {
  AftProblem p;
  AftResults gradients;
  Carries carries;

  AG_DEVICE void operator()(int64_t index) const {
    const int32_t c = take_axis(index, p.channels);
    const int32_t granule = take_axis(index, carries.boundaries - 1);
    const Channel channel = Channel::of(p, index, c);
    Sums sums = no_sums();
    for (int32_t t = granule * kGranule; t < lesser((granule + 1) * kGranule, p.length); ++t) {
      if constexpr (kBackward) {
        float dq = 0;
        sums.add(query_at(p, gradients.out, channel, t, &dq), Exp{});
        channel.write(gradients.q, t, dq);
      } else {
        sums.add(key_at(p, channel, t), Exp{});
      }
    }
    carries.after[carries.index(channel.b, granule, c)] = sums;
  }
};

constexpr int kSegments = 16;

struct Totals {
  Sums of[kSegments][32];
};

/// A block takes 32 channels, and each of its warps one segment of the granules.
__global__ void __launch_bounds__(kSegments * 32) scan(const __grid_constant__ Carries carries) {
  int64_t b = blockIdx.x;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int segment = static_cast<int>(threadIdx.x / 32);
  const int32_t c = take_axis(b, ceil_div(carries.channels, 32)) * 32 + lane;
  const int32_t granules = carries.boundaries - 1;
  const int32_t size = ceil_div(granules, +kSegments);
  const int32_t begin = segment * size;
  const int32_t end = c < carries.channels ? lesser(begin + size, granules) : begin;

  auto& totals = ptx::shared_memory<Totals>().of;
  AftLongSums<float> total = {no_sums()};
  for (int32_t i = begin; i < end; ++i) total.add(carries.after[carries.index(b, i, c)], Exp{});
  totals[segment][lane] = total.sums;
  __syncthreads();
  if (begin >= end) return;

  if (carries.reach.sees_before) {
    AftLongSums<float> running = {no_sums()};
    for (int other = 0; other < segment; ++other) running.add(totals[other][lane], Exp{});
    for (int32_t i = begin; i < end; ++i) {
      const Sums own = carries.after[carries.index(b, i, c)];
      carries.before[carries.index(b, i, c)] = running.sums;
      running.add(own, Exp{});
    }
  }
  if (carries.reach.sees_after) {
    AftLongSums<float> running = {no_sums()};
    if (end == granules) carries.after[carries.index(b, end, c)] = running.sums;
    for (int other = kSegments - 1; other > segment; --other) {
      running.add(totals[other][lane], Exp{});
    }
    for (int32_t i = end - 1; i >= begin; --i) {
      running.add(carries.after[carries.index(b, i, c)], Exp{});
      carries.after[carries.index(b, i, c)] = running.sums;
    }
  }
}

}  // namespace

Carries carry(const AftProblem& p, const AftResults* gradients, Call& call) {
  const int32_t granules = ceil_div(p.length, +kGranule);
  const int64_t count = p.batch * (granules + 1) * p.channels;
  const AftReach reach = p.reach(gradients != nullptr);
  Sums* after = call.allocate<Sums>(count);
  Sums* before = reach.sees_before && reach.sees_after ? call.allocate<Sums>(count) : after;
  const Carries carries = {before, after, granules + 1, p.channels, reach};

  const int64_t threads = p.batch * granules * p.channels;
  if (gradients != nullptr) {
    for_each(threads, call, Summarise<true>{p, *gradients, carries});
  } else {
    for_each(threads, call, Summarise<false>{p, {}, carries});
  }
  launch(scan, {p.batch * ceil_div(p.channels, 32), kSegments * 32, sizeof(Totals)}, call, carries);
  return carries;
}

}  // namespace attention_grid::cuda::aft
