// A validated attention call, as every back end receives it.
#pragma once

#include "core/call.h"
#include "plan/plan.h"
#include "problem/attention/kv_source.h"
#include "problem/attention/score_mods.h"

namespace attention_grid {

/// The largest head dimension, for q and k and for v.
inline constexpr int32_t kMaxHeadDim = 1024;
inline constexpr int32_t kMaxCudaHeadDim = 512;

/// `batch`, `heads` and `plan.queries` are positive. `plan.keys` and the head dimensions may be 0,
/// and the tensors that are then empty may be null.
struct Problem {
  int64_t batch = 0;
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  int32_t value_dim = 0;
  Plan plan;

  Strided q;  ///< Its dtype is the one that the kernels compute in.
  KvSource kv;
  Strided out;
  Strided lse;
  Strided stats;  ///< Two columns, whose meaning is the back end's own.

  ScoreMods mods;
  double dropout = 0;  ///< Within [0, 1].
  const int64_t* seed = nullptr;

  /// Whether the products may have the error of TF32. Never when a backward pass follows, which
  /// must find the same logits again.
  bool may_quantize = false;

  AG_INLINE int32_t group() const { return heads / kv_heads; }
  AG_INLINE Extents stats_extents() const { return {batch, heads, plan.queries, 2}; }

  /// Whether anything takes a key's row for its position.
  AG_INLINE bool reads_positions() const { return mods.reads_positions() || dropout > 0; }
};

/// The gradient of a sink is -p * (dout.out - dlse). A 16-bit `out` is too coarse for that, so a
/// back end may sum p * dout.v over the keys instead, if it is shown them all.
enum class SinkShare : uint8_t {
  first,  ///< Passes with the same sinks will follow for any other keys, and the results be added.
  later,  ///< One of those passes.
  alone,  ///< No other call adds to it, whatever other keys the rows have.
};

/// `out` and `lse` are read; the rest are overwritten. `bias` has stride 0 on the axes along which
/// the bias is broadcast, and receives the sum over them.
struct Gradients {
  Strided out;
  Strided lse;
  Strided q;
  Strided k;
  Strided v;
  Strided bias;
  Strided relative_bias;
  Strided sinks;
  SinkShare sink_share = SinkShare::first;
};

struct AttentionKernels {
  using Backward = void (*)(const Problem&, const Gradients&, Call&);

  void (*forward)(const Problem&, Call&);
  Backward backward;

  /// Adds to gradients of q, k and v that are accumulators, and takes no others. Null for a back
  /// end that writes no accumulators beside 16-bit inputs.
  Backward add_gradients;

  /// What a row's maximum in `stats` is multiplied by to give a natural logit.
  double (*stats_unit)(const Problem&);

  /// Whether `forward` takes pages and int8 rows as they are.
  bool reads_any_source;

  /// If not: whether it would read k and v through the plan's key map alone, so that the map may
  /// name rows past `plan.keys`.
  bool (*follows_key_map)(const Problem&);
};

/// The dense probabilities, which are the problem's `out`, with a column for each key.
struct WeightKernels {
  /// The engine gets no values and the final `stats`, and adds the probabilities of one plan.
  /// The other kernels follow the definition, for an `out` that holds each pair's count of
  /// branches.
  bool on_engine;

  void (*forward)(const Problem&, Call&);
  AttentionKernels::Backward backward;  ///< `out` holds the probabilities of all plans.
};

}  // namespace attention_grid
