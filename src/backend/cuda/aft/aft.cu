// AFT's forward and backward passes, and decoding. A thread gathers kStrip targets of one channel,
// so that it reads each source once for all of them.
#include "backend/backend.h"
#include "backend/cuda/aft/sources.h"
#include "backend/cuda/common/pack.h"

namespace attention_grid::cuda::aft {
namespace {

constexpr int kStrip = 16;
constexpr int kMostThreads = 128;
constexpr int kStagedSources = 32;

struct Pass {
  AftProblem p;
  AftResults gradients;
  Carries carries;
  int32_t threads;
};

/// What a block works out once for each pair: the weight, which all channels share.
struct SharedWeight {
  float w;

  AG_DEVICE static SharedWeight hidden() { return {kHidden}; }
  AG_DEVICE static SharedWeight at(const AftProblem& p, int64_t b, AftPlace place) {
    return {place.near ? *p.weights.at<float>(b, 0, place.row, place.column) : 0};
  }
  AG_DEVICE float of(const float* /*kernel*/) const { return w; }
};

/// Or where it lies in each head's kernel.
struct KernelTap {
  static constexpr int64_t kFar = INT64_MAX;
  static constexpr int64_t kNone = INT64_MIN;
  int64_t offset;

  AG_DEVICE static KernelTap hidden() { return {kNone}; }
  AG_DEVICE static KernelTap at(const AftProblem& p, int64_t /*b*/, AftPlace place) {
    return {place.near ? p.weights.offset(0, 0, place.row, place.column) : kFar};
  }
  AG_DEVICE float of(const float* kernel) const {
    if (offset == kFar) return 0;
    return offset == kNone ? kHidden : kernel[offset];
  }
};

template <class Weight>
struct alignas(16) Staged {
  Weight of[kStagedSources][kStrip];
};

/// A thread's part of a pass. Threads past the last channel repeat it, and write nothing.
template <bool kBackward>
struct Strip {
  Channel channel;
  bool writes;
  Tokens targets;
  Tokens window;

  AG_DEVICE explicit Strip(const Pass& pass) {
    const AftProblem& p = pass.p;
    int64_t index = blockIdx.x;
    const int32_t c = take_axis(index, ceil_div(p.channels, pass.threads)) * pass.threads +
                      static_cast<int32_t>(threadIdx.x);
    const int32_t first = take_axis(index, ceil_div(p.length, +kStrip)) * kStrip;
    channel = Channel::of(p, index, lesser(c, p.channels - 1));
    writes = c < p.channels;
    targets = {first, lesser(first + kStrip, p.length)};
    window = p.window(targets, kBackward, kGranule);
  }

  /// Calls `pair(target, source, w)` for each target and each source of the window.
  template <class Weight, class Pair>
  AG_DEVICE void for_pairs(const Pass& pass, const Pair& pair) const {
    const AftProblem& p = pass.p;
    const float* kernel = p.weights.at<float>(0, p.weights ? channel.head : 0);
    auto& staged = ptx::shared_memory<Staged<Weight>>().of;
    const Tokens seen = window.within({p.causal && kBackward ? targets.begin : 0,
                                       p.causal && !kBackward ? targets.end : p.length});
    for (int32_t first = seen.begin; first < seen.end; first += kStagedSources) {
      __syncthreads();
      for (int i = static_cast<int>(threadIdx.x); i < kStagedSources * kStrip; i += pass.threads) {
        const int32_t source = first + i / kStrip;
        const int32_t target = targets.begin + i % kStrip;
        const int32_t t = kBackward ? source : target;
        const int32_t j = kBackward ? target : source;
        const bool visible = t < p.length && j < (p.causal ? t + 1 : p.length);
        staged[i / kStrip][i % kStrip] =
            visible ? Weight::at(p, channel.b, p.place(t, j)) : Weight::hidden();
      }
      __syncthreads();
      for (int32_t i = first; i < lesser(first + kStagedSources, seen.end); ++i) {
        const Sums source =
            kBackward ? query_at(p, pass.gradients.out, channel, i) : key_at(p, channel, i);
        AG_UNROLL
        for (int target = 0; target < kStrip; ++target) {
          pair(target, source, staged[i - first][target].of(kernel));
        }
      }
    }
  }
};

template <class Weight>
__global__ void __launch_bounds__(kMostThreads) gather_keys(const __grid_constant__ Pass pass) {
  const AftProblem& p = pass.p;
  const Strip<false> strip(pass);
  const Channel channel = strip.channel;
  const Sums far = pass.carries.outside(channel, strip.window);
  Sums sums[kStrip];
  AG_UNROLL
  for (Sums& each : sums) each = far;

  strip.for_pairs<Weight>(pass, [&](int i, const Sums& key, float w) {
    const bool hidden = w == kHidden;
    sums[i].add({hidden ? w : key.row_max + w, hidden ? 0 : key.x, 1}, Exp{});
  });

  AG_UNROLL
  for (int i = 0; i < kStrip; ++i) {
    const int32_t t = strip.targets.begin + i;
    if (!strip.writes || t >= p.length) continue;
    const AftOutput<float> output = aft_output(channel.read(p.q, t), sums[i], Exp{});
    channel.write(p.out, t, output.out);
    if (!p.row_max || (p.uniform() && t > 0)) continue;
    *p.row_max.at<float>(channel.b, 0, t, channel.c) = output.row_max;
    *p.scale.at<float>(channel.b, 0, t, channel.c) = output.scale;
  }
}

template <class Weight>
__global__ void __launch_bounds__(kMostThreads) gather_queries(const __grid_constant__ Pass pass) {
  const AftProblem& p = pass.p;
  const Strip<true> strip(pass);
  const Channel channel = strip.channel;
  const Sums far = pass.carries.outside(channel, strip.window);
  Sums keys[kStrip];
  PairGradient sums[kStrip];
  AG_UNROLL
  for (int i = 0; i < kStrip; ++i) {
    keys[i] = key_at(p, channel, lesser(strip.targets.begin + i, p.length - 1));
    sums[i] = pair_gradient(far, keys[i], far.x == 0 && far.y == 0 ? kHidden : 0);
  }

  strip.for_pairs<Weight>(pass, [&](int i, const Sums& query, float w) {
    const PairGradient pair = pair_gradient(query, keys[i], w);
    sums[i] = {sums[i].k + pair.k, sums[i].v + pair.v};
  });

  AG_UNROLL
  for (int i = 0; i < kStrip; ++i) {
    const int32_t j = strip.targets.begin + i;
    if (!strip.writes || j >= p.length) continue;
    channel.write(pass.gradients.k, j, sums[i].k);
    channel.write(pass.gradients.v, j, sums[i].v);
  }
}

void run(void (*shared)(Pass), void (*by_head)(Pass), const AftProblem& p,
         const AftResults& gradients, const Carries& carries, const Call& call) {
  const int32_t threads = lesser(round_up(p.channels, 32), +kMostThreads);
  const int64_t blocks = p.batch * ceil_div(p.length, +kStrip) * ceil_div(p.channels, threads);
  launch(p.form == AftForm::kernel ? by_head : shared, {blocks, threads, sizeof(Staged<KernelTap>)},
         call, {p, gradients, carries, threads});
}

void forward(const AftProblem& p, Call& call) {
  const DeviceGuard guard(call.device());
  run(gather_keys<SharedWeight>, gather_keys<KernelTap>, p, {}, carry(p, nullptr, call), call);
}

void backward(const AftProblem& p, const AftResults& gradients, Call& call) {
  const DeviceGuard guard(call.device());
  if (gradients.weights) write_weight_gradient(p, gradients, call);
  AftResults by_channel = gradients;
  const int64_t size = int64_t{p.length} * p.channels;
  if (p.head_dim > 1) {
    by_channel.k = {call.allocate<float>(p.batch * size), DType::f32, size, 0, p.channels, 1};
  }
  run(gather_queries<SharedWeight>, gather_queries<KernelTap>, p, by_channel,
      carry(p, &gradients, call), call);
  if (p.head_dim > 1) {
    // The channels of a head are the terms of its sum.
    const Strided terms{by_channel.k.data, DType::f32, size, 1, p.channels, p.head_dim};
    sum_heads(terms, p.head_dim, gradients.k, {p.batch, 1, p.length, p.channels / p.head_dim},
              call);
  }
}

struct Lane {
  using Number = float;
  using Value = float;
  static constexpr float kLowest = aft::kLowest;

  Channel channel;
  Exp exp;

  AG_DEVICE float read(const Strided& x, int32_t row) const { return channel.read(x, row); }
  AG_DEVICE void write(const Strided& x, int32_t row, float value) const {
    channel.write(x, row, value);
  }
};

struct Decode {
  AftProblem p;
  AftStates states;

  AG_DEVICE void operator()(int64_t index) const {
    const int32_t c = take_axis(index, p.channels);
    aft_decode_lanes(p, states, index, Lane{{index, c, c}, {}});
  }
};

void decode(const AftProblem& p, const AftStates& states, Call& call) {
  const DeviceGuard guard(call.device());
  for_each(p.batch * p.channels, call, Decode{p, states});
}

}  // namespace
}  // namespace attention_grid::cuda::aft

namespace attention_grid::cuda {

template <>
AftKernels kernels() {
  return {aft::forward, aft::backward, aft::decode};
}

}  // namespace attention_grid::cuda
