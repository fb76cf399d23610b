// What the host hands to the forward and backward kernels, and how their blocks find their work.
#pragma once

#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/flat_index.h"
#include "backend/cuda/common/gradient_passes.h"
#include "backend/cuda/common/softmax.h"
#include "backend/cuda/common/tiles.h"
#include "backend/cuda/sm80/bias_gradient.h"

namespace attention_grid::cuda::sm80 {

/// Orders `ranks` tiles of each of `units` heads. Heads are taken in sections whose data fits in
/// the L2 cache together, and a section's tiles in rising rank, which puts the longest first.
struct Schedule {
  int64_t units = 0;
  int32_t ranks = 0;
  int32_t section = 1;

  Schedule() = default;

  Schedule(int64_t unit_count, int32_t rank_count, int64_t bytes_per_unit)
      : units(unit_count), ranks(rank_count) {
    constexpr int64_t kCacheBytes = 16 << 20;
    section = static_cast<int32_t>(clamped<int64_t>(kCacheBytes / (bytes_per_unit + 1), 1, 64));
  }

  int64_t blocks() const { return units * ranks; }

  /// Returns this block's rank and sets its unit.
  AG_DEVICE int32_t place(int64_t& unit) const {
    int64_t index = blockIdx.x;
    int64_t rank = take_axis(index, int64_t{section} * ranks);
    unit = index * section;
    unit += take_axis(rank, lesser<int64_t>(section, units - unit));
    return static_cast<int32_t>(rank);
  }
};

/// Picks a compiled kernel. A *general* kernel serves every option, on smaller tiles; the others
/// need bare scores and no dropout. Wider heads than `head_dim` are for f32 kernels only.
struct Variant {
  int32_t head_dim = 0;
  bool general = false;
};

/// Results over separate ranges of keys, not yet normalised: [B, H, Nq, splits] rows.
struct Partials {
  int32_t splits = 1;
  int32_t value_dim = 0;
  float* out = nullptr;
  RowStats* stats = nullptr;

  AG_DEVICE int64_t index(const Problem& p, int64_t b, int32_t h, int32_t row) const {
    return ((b * p.heads + h) * p.plan.queries + row) * splits;
  }
};

/// q, k, v and out have the kernel's dtype and aligned rows.
struct ForwardJob {
  Problem p;
  Scoring scoring;
  int32_t fold = 1;         ///< Heads whose queries share tiles, and so each read of k and v.
  int32_t slices = 1;       ///< Of the value dimension, one for each block.
  bool prefetches = false;  ///< Whether to fetch each next tile of k and v into the L2 cache.
  Partials partials;
  Schedule schedule;  ///< Units are [B, H / fold, splits, slices].
};

constexpr int forward_rows(Variant variant) { return variant.general ? 64 : 128; }

template <DType kType>
void launch_forward(Variant variant, const ForwardJob& job, Call& call);

/// Writes the results of `p` from the job's partials.
void join_splits(const Problem& p, const ForwardJob& job, Call& call);

/// As for ForwardJob, and likewise `g.out`. `g.k` and `g.v` have aligned rows, H / fold heads, and
/// both either the kernel's dtype or f32.
struct BackwardJob {
  Problem p;
  Gradients g;
  Scoring scoring;
  BackwardScratch scratch;
  KeyIndex index;
  BiasGradients biases;
  int32_t fold = 1;  ///< Heads whose gradients of k and v one block adds up.
  int32_t slices = 1;
  int32_t first_tile = 0;  ///< The key tile of rank 0.
  Schedule schedule;       ///< Units are [B, H / fold, slices].
};

constexpr int backward_keys(Variant variant) { return variant.general ? 64 : 128; }

/// The shared memory that a backward kernel needs.
template <DType kType>
int backward_bytes(Variant variant);

template <DType kType>
void launch_backward(Variant variant, const BackwardJob& job, Call& call);

/// The compile-time form of a Variant.
template <DType kDType, int kDim, bool kIsGeneral>
struct Kernel {
  static constexpr DType kType = kDType;
  static constexpr int kHeadDim = kDim;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr bool kAnyHeadDim = kType == DType::f32;
  static constexpr Variant kVariant{kHeadDim, kGeneral};
};

/// Returns `use(Kernel<...>{})` for the variant. These are all the kernels that are compiled.
template <DType kType, class Use>
auto with_kernel(Variant variant, const Use& use) {
  if constexpr (kType != DType::f32) {
    if (variant.head_dim == 256) return use(Kernel<kType, 256, true>{});
    if (!variant.general && variant.head_dim == 64) return use(Kernel<kType, 64, false>{});
    if (!variant.general) return use(Kernel<kType, 128, false>{});
  }
  return variant.head_dim == 64 ? use(Kernel<kType, 64, true>{}) : use(Kernel<kType, 128, true>{});
}

/// The keys of one cell that a query slot sees; none for a slot past the last.
AG_DEVICE uint64_t keys_seen_by(const Plan& plan, int64_t b, int32_t h, int32_t slot,
                                int32_t key_cell) {
  if (slot >= plan.queries) return 0;
  return visible_bits(plan, b, h, slot, plan.row_spans(b, h, slot), key_cell);
}

/// A permutation's table for one head, or null where it is the identity.
AG_DEVICE const int32_t* row_map(const Table<const int32_t>& rows,
                                 const Table<const int32_t>& in_order, int64_t b, int32_t h) {
  return !rows || (in_order && *in_order.at(b, h) != 0) ? nullptr : rows.at(b, h);
}

}  // namespace attention_grid::cuda::sm80
