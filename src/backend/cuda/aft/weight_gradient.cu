// The gradient of AFT's weights. Each sum has one owner and a fixed order, so there are no atomics.
#include "backend/backend.h"
#include "backend/cuda/aft/sources.h"
#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/ptx/warp.h"

namespace attention_grid::cuda::aft {
namespace {

constexpr int kQueries = 4;
constexpr int kKeys = 8;
constexpr int kThreads = 128;

struct PairTiles {
  AftProblem p;
  AftResults gradients;
  int32_t across;  ///< The tiles that cover the keys near kQueries queries.
};

struct Partials {
  float w[kQueries * kKeys];
  float of[kQueries * kKeys][kThreads];
};

/// For a weight of one pair: a block sums kQueries x kKeys pairs over the batch and the channels.
__global__ void __launch_bounds__(kThreads) sum_pairs(const __grid_constant__ PairTiles tiles) {
  const AftProblem& p = tiles.p;
  const auto thread = static_cast<int>(threadIdx.x);
  int64_t copy = blockIdx.x;
  const int32_t tile = take_axis(copy, tiles.across);
  const int32_t t0 = take_axis(copy, ceil_div(p.length, +kQueries)) * kQueries;
  const int32_t j0 = greater(t0 - p.left, 0) + tile * kKeys;
  if (j0 >= lesser(t0 + kQueries + p.right, p.length)) return;

  // The element of `x` for a pair of the tile, or null.
  const auto element = [&](const Strided& x, int pair) -> float* {
    const int32_t t = t0 + pair / kKeys;
    const int32_t j = j0 + pair % kKeys;
    if (t >= p.length || j >= (p.causal ? t + 1 : p.length)) return nullptr;
    const AftPlace place = p.place(t, j);
    return place.near ? x.at<float>(copy, 0, place.row, place.column) : nullptr;
  };
  auto& shared = ptx::shared_memory<Partials>();
  if (thread < kQueries * kKeys) {
    const float* w = element(p.weights, thread);
    shared.w[thread] = w == nullptr ? kHidden : *w;
  }
  __syncthreads();

  float sums[kQueries][kKeys] = {};
  const int64_t count = p.batch / p.weight_extents.batch * p.channels;
  for (int64_t index = thread; index < count; index += kThreads) {
    int64_t b = index;
    const int32_t c = take_axis(b, p.channels);
    const Channel channel = {copy + b, c, c};
    Sums keys[kKeys];
    AG_UNROLL
    for (int j = 0; j < kKeys; ++j) keys[j] = key_at(p, channel, lesser(j0 + j, p.length - 1));
    AG_UNROLL
    for (int t = 0; t < kQueries; ++t) {
      const Sums query = query_at(p, tiles.gradients.out, channel, lesser(t0 + t, p.length - 1));
      AG_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        sums[t][j] += pair_gradient(query, keys[j], shared.w[t * kKeys + j]).k;
      }
    }
  }

  AG_UNROLL
  for (int pair = 0; pair < kQueries * kKeys; ++pair) {
    shared.of[pair][thread] = sums[pair / kKeys][pair % kKeys];
  }
  __syncthreads();
  for (int pair = thread / 32; pair < kQueries * kKeys; pair += kThreads / 32) {
    float total = 0;
    for (int i = ptx::lane(); i < kThreads; i += 32) total += shared.of[pair][i];
    total = sum_across(32, total);
    float* to = ptx::lane() == 0 ? element(tiles.gradients.weights, pair) : nullptr;
    if (to != nullptr) *to = total;
  }
}

/// For weights that all queries share: partial sums [B, segments, rows, columns, C].
struct Taps {
  AftProblem p;
  AftResults gradients;
  float* partials;
  int32_t segment;
  int32_t segments;

  AG_DEVICE int64_t index(int64_t part, int64_t row, int64_t column, int32_t c) const {
    const Extents& taps = p.weight_extents;
    return ((part * taps.rows + row) * taps.columns + column) * p.channels + c;
  }
};

/// A thread sums kKeys neighbouring taps of one channel over a segment of the queries.
struct SumSegments : Taps {
  AG_DEVICE void operator()(int64_t part) const {
    const Extents& taps = p.weight_extents;
    const int32_t c = take_axis(part, p.channels);
    const int32_t first = take_axis(part, ceil_div<int64_t>(taps.columns, kKeys)) * kKeys;
    const int32_t row = take_axis(part, taps.rows);
    int64_t b = part;
    const int32_t begin = take_axis(b, segments) * segment;
    const Channel channel = Channel::of(p, b, c);
    const int64_t shift = (row - taps.rows / 2) * p.line;

    float w[kKeys];
    float sums[kKeys] = {};
    AG_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      const int32_t across = first + i - p.origin;
      const bool used = -p.left <= across && across <= p.right;
      w[i] = used ? *p.weights.at<float>(b, channel.head, row, first + i) : kHidden;
    }
    for (int32_t t = begin; t < lesser(begin + segment, p.length); ++t) {
      if (t + shift < 0 || t + shift >= p.length) continue;
      const Sums query = query_at(p, gradients.out, channel, t);
      const int32_t x = t % p.line;
      AG_UNROLL
      for (int i = 0; i < kKeys; ++i) {
        const int32_t across = first + i - p.origin;
        if (x + across < 0 || x + across >= p.line) continue;
        const auto j = static_cast<int32_t>(t + shift + across);
        sums[i] += pair_gradient(query, key_at(p, channel, j), w[i]).k;
      }
    }
    AG_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      if (first + i < taps.columns) partials[index(part, row, first + i, c)] = sums[i];
    }
  }
};

/// A warp sums one tap of one head over the segments and the head's channels.
struct SumTaps : Taps {
  AG_DEVICE void operator()(int64_t thread) const {
    const Extents& taps = p.weight_extents;
    int64_t copy = thread / 32;
    const int32_t head = take_axis(copy, taps.heads);
    const int32_t column = take_axis(copy, taps.columns);
    const int32_t row = take_axis(copy, taps.rows);
    const auto width = static_cast<int32_t>(p.channels / taps.heads);
    const int64_t parts = p.batch / taps.batch * segments;
    float total = 0;
    for (int64_t i = ptx::lane(); i < parts * width; i += 32) {
      int64_t part = i;
      const int32_t c = head * width + take_axis(part, width);
      total += partials[index(copy * parts + part, row, column, c)];
    }
    total = sum_across(32, total);
    if (ptx::lane() == 0) *gradients.weights.at<float>(copy, head, row, column) = total;
  }
};

}  // namespace

void write_weight_gradient(const AftProblem& p, const AftResults& gradients, Call& call) {
  const Extents& extents = p.weight_extents;
  if (p.form != AftForm::kernel && extents.rows > 1) {
    Backend(call).zero(gradients.weights, extents);
    const int32_t across = ceil_div(lesser(p.left + p.right + kQueries, p.length), +kKeys);
    const int64_t blocks = extents.batch * ceil_div(p.length, +kQueries) * across;
    launch(sum_pairs, {blocks, kThreads, sizeof(Partials)}, call, {p, gradients, across});
    return;
  }

  // Segments grow with the number of taps, so that the partial sums stay smaller than q.
  const Call::Scope scope(call);
  const int64_t count = extents.rows * extents.columns;
  const auto segment = static_cast<int32_t>(lesser<int64_t>(2 * count + 32, p.length));
  const int32_t segments = ceil_div(p.length, segment);
  const int64_t lanes = p.batch * segments * p.channels;
  const Taps taps = {p, gradients, call.allocate<float>(lanes * count), segment, segments};
  for_each(lanes * extents.rows * ceil_div<int64_t>(extents.columns, kKeys), call,
           SumSegments{taps});
  for_each(extents.batch * extents.heads * count * 32, call, SumTaps{taps});
}

}  // namespace attention_grid::cuda::aft
