// The forward kernel. A block takes one tile of queries through the tiles of keys that it sees,
// and each of its four warps keeps the output of its own rows in registers. The copy of V overlaps
// the product with K, and the copy of the next K the softmax and the product with V.
#pragma once

#include "backend/cuda/common/blocks.h"
#include "backend/cuda/sm80/jobs.h"
#include "backend/cuda/sm80/online_softmax.h"
#include "backend/cuda/sm80/scores.h"

namespace attention_grid::cuda::sm80 {

template <class K>
class ForwardBlock {
 public:
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kRows = forward_rows(K::kVariant);
  static constexpr int kM = kRows / kWarps / 16;
  static constexpr int kResident = K::kHeadDim * kM * size_of(K::kType) > 256 ? 2 : 3;

  /// One row of the tile. Those past the last repeat it.
  struct Query {
    const Element<K::kType>* q;
    Element<K::kType>* out;
    int32_t head;
    int32_t row;
  };

  /// What all threads have in common. It lies in shared memory because registers are scarce.
  struct Place {
    int64_t b = 0;
    int32_t h = 0;  ///< The first of the folded heads.
    int32_t first_row = 0;
    int32_t rows = 0;          ///< That exist.
    int32_t first_column = 0;  ///< Of v and out.
    int32_t split = 0;
    SlotRows<const Element<K::kType>> k;
    SlotRows<const Element<K::kType>> v;
    Dropout dropout;
    Span slots;
    Span tiles;  ///< Of keys.
    Reach reach;
  };

  struct Shared {
    SharedTile<K::kType, kRows, K::kHeadDim> q;
    SharedTile<K::kType, kCell, K::kHeadDim> k;
    SharedTile<K::kType, kCell, K::kHeadDim> v;
    Query queries[kRows];
    KeyLabels labels;
    Place place;
    uint64_t seen[kWarps];      ///< The union of `visible` over each warp's threads.
    uint64_t unbiased[kWarps];  ///< The keys that a bias of -inf has left to each warp's rows.
    union {
      uint64_t visible[kRows];  ///< The keys of a tile that each row sees.
      RowStats stats[kRows];
    };
  };

  AG_DEVICE explicit ForwardBlock(const ForwardJob& job)
      : job_(job),
        p_(job.p),
        shared_(ptx::shared_memory<Shared>()),
        at_(shared_.place),
        softmax_(job.scoring.to_log2) {}

  AG_DEVICE void run() {
    find_place();
    __syncthreads();
    load_queries(0);
    TileWalk walk(at_.tiles);
    const auto classify = [&](int32_t index) {
      const Span keys{index * kCell, (index + 1) * kCell};
      return with_cells(at_.reach.cover(keys), p_.plan, at_.b, at_.h, at_.slots, keys);
    };
    Tile tile = walk.next(classify, at_.tiles.end);
    if (tile) load_keys(tile, 0);

    while (tile) {
      const int32_t first_key = tile.index * kCell;
      if (!tile.full) find_visible_keys(tile);
      if (K::kGeneral && p_.reads_positions())
        shared_.labels.fill(p_, at_.dropout, at_.b, at_.h, first_key);
      finish_copies();
      // The value of a key that no query sees may be NaN, which a weight of 0 would not stop.
      shared_.v.template load_slots<kThreads>(at_.v, first_key,
                                              tile.full ? 0 : ~union_of(shared_.seen));
      if (K::kGeneral && job_.prefetches) prefetch_tile(tile.index + 1);
      Sums<kM, kCell / 8> scores = {};
      multiply_queries_and_keys(tile, scores);
      const uint32_t kept_bits = has_rows() ? to_scores(tile, scores) : 0;
      if (is_biased()) note_unbiased_keys(scores);

      finish_copies();
      tile = walk.next(classify, at_.tiles.end);
      if (tile) load_keys(tile, 0);
      if (K::kAnyHeadDim && tile && p_.head_dim > K::kHeadDim) load_queries(0);
      if (is_biased()) clear_values(~union_of(shared_.unbiased));
      if (!has_rows()) continue;
      softmax_.absorb(scores, out_);
      if constexpr (K::kGeneral) {
        if (p_.dropout > 0) drop(scores, kept_bits);
      }
      multiply<kCell>(out_, HeldFactor<K::kType, kM, kCell / 8>{scores},
                      right_factor<Depth::down>(shared_.v, 0));
    }
    finish_copies();
    if (K::kGeneral && job_.partials.splits > 1) return write_partials();
    write_output();
  }

 private:
  using T = Element<K::kType>;

  AG_DEVICE int32_t fold() const { return K::kGeneral ? job_.fold : 1; }

  /// In decoding only the warp with the first rows has work. Warp n runs on the nth quarter of a
  /// multiprocessor, so blocks differ in which warp that is.
  AG_DEVICE static int warp() {
    const uint32_t turn = K::kGeneral ? blockIdx.x * 0x9E3779B1U >> 30 : 0;
    return static_cast<int>((threadIdx.x / 32 + turn) % kWarps);
  }

  AG_DEVICE static int warp_row() { return warp() * 16 * kM; }
  AG_DEVICE const Query& query(int row) const { return shared_.queries[warp_row() + row]; }

  AG_DEVICE bool has_rows() const { return !K::kGeneral || warp_row() < at_.rows; }

  AG_DEVICE bool is_biased() const { return K::kGeneral && p_.mods.can_hide(); }

  AG_DEVICE static uint64_t union_of(const uint64_t (&words)[kWarps]) {
    return words[0] | words[1] | words[2] | words[3];
  }

  AG_DEVICE static void unite_lanes(uint64_t bits, uint64_t (&words)[kWarps]) {
    const uint64_t low = ptx::warp_or(static_cast<uint32_t>(bits));
    const uint64_t high = ptx::warp_or(static_cast<uint32_t>(bits >> 32));
    if (ptx::lane() == 0) words[threadIdx.x / 32] = high << 32 | low;
  }

  /// With folded heads, the rows run through all heads of one slot before the next slot.
  AG_DEVICE void find_place() {
    const Plan& plan = p_.plan;
    Place at;
    at.first_row = (job_.schedule.ranks - 1 - job_.schedule.place(at.b)) * kRows;
    if constexpr (K::kAnyHeadDim) at.first_column = take_axis(at.b, job_.slices) * K::kHeadDim;
    if constexpr (K::kGeneral) at.split = take_axis(at.b, job_.partials.splits);
    at.h = take_axis(at.b, p_.heads / fold()) * fold();
    at.rows = lesser(plan.queries * fold() - at.first_row, kRows);
    if (threadIdx.x < kRows) {
      const int32_t index = at.first_row + lesser(static_cast<int32_t>(threadIdx.x), at.rows - 1);
      const int32_t h = at.h + index % fold();
      const int32_t row = plan.query_row(at.b, at.h, index / fold());
      shared_.queries[threadIdx.x] = {p_.q.at<const T>(at.b, h, row),
                                      p_.out.at<T>(at.b, h, row) + at.first_column, h, row};
    }
    if (threadIdx.x < kThreads - 32) return;

    const int32_t kv_head = at.h / p_.group();
    const int32_t* rows = row_map(plan.key_rows, plan.keys_in_order, at.b, at.h);
    const int32_t count = plan.key_count(at.b, at.h);
    at.k = {p_.kv.k, at.b, kv_head, rows, count, p_.head_dim};
    at.v = {p_.kv.v, at.b, kv_head, rows, count, p_.value_dim};
    at.v = at.v.from_column(at.first_column);
    if (K::kGeneral && p_.dropout > 0) at.dropout = Dropout(p_.dropout, *p_.seed, at.b);
    at.slots = {at.first_row / fold(), (at.first_row + at.rows - 1) / fold() + 1};
    at.reach = reach_of(plan, at.b, at.h, at.slots);
    at.tiles = own_tiles(at);
    if (ptx::lane() == 0) shared_.place = at;
  }

  /// Splits divide the keys that are really there, whatever the size of the cache that holds them.
  AG_DEVICE Span own_tiles(const Place& at) const {
    const Span tiles = tiles_of(at.reach.extent(), kCell);
    if (!K::kGeneral) return tiles;
    const int32_t share = ceil_div(tiles.end - tiles.begin, job_.partials.splits);
    return overlap(tiles, {tiles.begin + at.split * share, tiles.begin + (at.split + 1) * share});
  }

  AG_DEVICE void load_queries(int32_t column) {
    const auto row_at = [&](int row) {
      return Row<const T>{shared_.queries[row].q + column, true};
    };
    shared_.q.template load<kThreads>(row_at, p_.head_dim - column);
  }

  AG_DEVICE void load_keys(Tile tile, int32_t column) {
    shared_.k.template load_slots<kThreads>(at_.k.from_column(column), tile.index * kCell);
  }

  /// The block copies one matrix at a time, which alone keeps too few bytes in flight for decoding.
  AG_DEVICE void prefetch_tile(int32_t index) const {
    if (index >= at_.tiles.end) return;
    const SlotRows<const T>& from = threadIdx.x < kCell ? at_.k : at_.v;
    const T* row = from.at(index * kCell + static_cast<int32_t>(threadIdx.x % kCell)).data;
    AG_UNROLL
    for (int column = 0; column < K::kHeadDim; column += 128 / sizeof(T)) {
      if (column < from.columns) ptx::prefetch(row + column);
    }
  }

  AG_DEVICE void multiply_queries_and_keys(Tile tile, Sums<kM, kCell / 8>& products) {
    for (int32_t column = K::kHeadDim;; column += K::kHeadDim) {
      if (has_rows()) {
        multiply<K::kHeadDim>(products, left_factor<Depth::along>(shared_.q, warp_row()),
                              right_factor<Depth::along>(shared_.k, 0));
      }
      if (!K::kAnyHeadDim || column >= p_.head_dim) return;
      __syncthreads();
      load_queries(column);
      load_keys(tile, column);
      finish_copies();
    }
  }

  AG_DEVICE void find_visible_keys(Tile tile) {
    const int32_t row = lesser(static_cast<int32_t>(threadIdx.x), at_.rows - 1);
    uint64_t bits = 0;
    if (threadIdx.x < kRows) {
      bits = keys_seen_by(p_.plan, at_.b, at_.h, (at_.first_row + row) / fold(), tile.index);
      shared_.visible[threadIdx.x] = bits;
    }
    unite_lanes(bits, shared_.seen);
  }

  /// Returns the bits of the dropout mask.
  AG_DEVICE uint32_t to_scores(Tile tile, Sums<kM, kCell / 8>& scores) const {
    uint32_t kept_bits = 0;
    if constexpr (K::kGeneral) {
      const Query& upper = query(lane_row());
      const Query& lower = query(lane_row() + 8);
      const bool consecutive = at_.k.rows == nullptr && (tile.index + 1) * kCell <= p_.plan.keys;
      const Pairs pairs{at_.b,
                        {upper.head, lower.head},
                        {upper.row, lower.row},
                        shared_.labels,
                        lane_column(),
                        consecutive};
      Sums<1, kCell / 8> unused;
      if (!job_.scoring.bare) {
        p_.mods.apply(job_.scoring, ScoreFragment<kCell / 8>{p_, pairs, scores, unused});
      }
      if (p_.dropout > 0) kept_bits = dropout_bits<kCell / 8>(at_.dropout, pairs);
    }
    if (!tile.full) hide(scores, shared_.visible + warp_row(), 0);
    return kept_bits;
  }

  AG_DEVICE void note_unbiased_keys(const Sums<kM, kCell / 8>& scores) {
    uint64_t bits = 0;
    for_each_entry(scores, [&](int m, int n, int i) {
      if (scores[m][n][i] != -kInfinity) bits |= uint64_t{1} << (8 * n + i % 2);
    });
    unite_lanes(has_rows() ? bits << lane_column() : 0, shared_.unbiased);
  }

  AG_DEVICE void clear_values(uint64_t keys) {
    if (keys == 0) return;
    shared_.v.template rewrite<kThreads>(
        [&](uint32_t row, uint32_t word) { return (keys >> row & 1) != 0 ? 0 : word; });
    __syncthreads();
  }

  /// Calls `finish(query, stats)` on one lane for each of the warp's rows that exists.
  template <class Finish>
  AG_DEVICE void finish_rows(const Finish& finish) {
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const RowStats stats = softmax_.total(r);
      if (lane_column() == 0) shared_.stats[warp_row() + 8 * r + lane_row()] = stats;
    }
    ptx::sync_warp();
    const int row = warp_row() + ptx::lane();
    if (ptx::lane() < 16 * kM && row < at_.rows) finish(shared_.queries[row], shared_.stats[row]);
    ptx::sync_warp();
  }

  AG_DEVICE void write_partials() {
    const Partials& partials = job_.partials;
    const auto index = [&](const Query& own) {
      return partials.index(p_, at_.b, own.head, own.row) + at_.split;
    };
    finish_rows([&](const Query& own, RowStats stats) {
      if (at_.first_column == 0) partials.stats[index(own)] = stats;
    });
    const auto row_at = [&](int row) {
      return Row<float>{partials.out + index(query(row)) * partials.value_dim + at_.first_column,
                        warp_row() + row < at_.rows};
    };
    store_floats(out_, row_at, partials.value_dim - at_.first_column);
  }

  AG_DEVICE void write_output() {
    // Each row's sum gives way to the factor of its output.
    finish_rows([&](const Query& own, RowStats& stats) {
      stats.sum =
          finish_row(p_, job_.scoring, at_.b, own.head, own.row, stats, at_.first_column == 0);
    });
    for_each_entry(out_, [&](int m, int n, int i) {
      out_[m][n][i] *= shared_.stats[warp_row() + 16 * m + 8 * (i / 2) + lane_row()].sum;
    });
    stage(out_, shared_.q, warp_row(), 0);
    __syncthreads();
    const auto row_at = [&](int row) { return Row<T>{shared_.queries[row].out, row < at_.rows}; };
    shared_.q.template store<kThreads>(row_at, p_.value_dim - at_.first_column);
  }

  const ForwardJob& job_;
  const Problem& p_;
  Shared& shared_;
  const Place& at_;
  OnlineSoftmax<kM, K::kType == DType::f32> softmax_;
  Sums<kM, K::kHeadDim / 8> out_ = {};
};

template <DType kType>
void launch_forward(Variant variant, const ForwardJob& job, Call& call) {
  with_kernel<kType>(variant, [&]<class K>(K /*kernel*/) {
    using Block = ForwardBlock<K>;
    launch_blocks<Block, Block::kThreads, Block::kResident>(job, call);
  });
}

}  // namespace attention_grid::cuda::sm80
