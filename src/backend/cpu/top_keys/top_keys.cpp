// Scores a run of queries against one strip of keys after another, with a key to a lane.
#include "backend/backend.h"
#include "backend/cpu/tile/rows.h"
#include "backend/cpu/top_keys/shortlist.h"
#include "problem/top_keys/problem.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// A transposed strip of keys stays in the first-level cache.
constexpr int kStrip = kStripVectors * kLanes;
static_assert(kStrip <= Shortlist::kMostOffered);

/// Rows of q, one for each query and head, in one product.
constexpr int kRows = 24;

/// With fewer queries than workers, tasks take so many keys or more.
constexpr int32_t kLeastSplit = 8 * kStrip;

/// Where they leave each query's ranks of all keys.
struct RankTable {
  Int* data;
  int32_t queries;
  int32_t keys;  ///< Whole strips.

  AG_INLINE Int* row(int64_t b, int32_t query) const { return data + (b * queries + query) * keys; }
};

class alignas(kCacheLine) Indexer {
 public:
  Indexer(Arena& arena, const TopKeysProblem& p, int32_t most_queries)
      : p_(p),
        q_(arena.tile(int64_t{most_queries} * p.heads, p.head_dim)),
        weights_(arena.take<Real>(int64_t{most_queries} * p.heads)),
        k_rows_(arena.tile(kStrip, p.head_dim)),
        k_(arena.rows(round_up(p.head_dim, kLanes), kStrip)),
        products_(arena.rows(kRows, kStrip)),
        ranks_(arena.take<Int>(kStrip)),
        shown_(arena.take<Int>(kStrip)),
        lists_(arena.take<Shortlist>(most_queries)) {
    for (int32_t i = 0; i < most_queries; ++i) {
      const Shortlist list(arena, lesser(p.top_k, greater(p.keys, 1)));
      if (lists_ != nullptr) ::new (lists_ + i) Shortlist(list);
    }
  }

  void run(int64_t b, int32_t first, int32_t count) {
    // With room for every key, no score is needed.
    if (p_.reach(first + count - 1) <= p_.top_k) return write_all(b, first, count);
    for (int32_t i = 0; i < count; ++i) lists_[i].reset();
    score(b, first, count, 0, p_.keys,
          [&](int32_t query, int32_t /*key*/) { lists_[query].offer(ranks_, shown_, kStrip); });
    for (int32_t i = 0; i < count; ++i) write_best(lists_[i], b, first + i);
  }

  /// The first half of run(), for the whole strips of keys [begin, end).
  void rank(int64_t b, int32_t first, int32_t count, int32_t begin, int32_t end,
            const RankTable& table) {
    if (p_.reach(first + count - 1) <= p_.top_k) return;
    for (int32_t i = 0; i < count; ++i) {
      for (int32_t key = begin; key < end; key += kLanes) {
        store(table.row(b, first + i) + key, Ints{} + kNoRank);
      }
    }
    score(b, first, count, begin, end, [&](int32_t query, int32_t key) {
      __builtin_memcpy(table.row(b, first + query) + key, ranks_, kStrip * sizeof(Int));
    });
  }

  /// The second half, for one query.
  void choose(int64_t b, int32_t row, const RankTable& table) {
    if (p_.reach(row) <= p_.top_k) return write_all(b, row, 1);
    lists_->reset();
    const Ints lanes = __builtin_convertvector(lane_numbers(), Ints);
    for (int32_t key = 0; key < p_.reach(row); key += kStrip) {
      for (int i = 0; i < kStrip; i += kLanes) store(shown_ + i, lanes + (key + i));
      lists_->offer(table.row(b, row) + key, shown_, kStrip);
    }
    write_best(*lists_, b, row);
  }

 private:
  /// Calls `take(query, key)` with the `ranks_` of each strip of which the query may see a part.
  void score(int64_t b, int32_t first, int32_t count, int32_t begin, int32_t end,
             const auto& take) {
    end = lesser(end, p_.reach(first + count - 1));
    load_queries(b, first, count);
    for (int32_t key = begin, skipped = 0; key < end; key += kStrip) {
      while (p_.reach(first + skipped) <= key) ++skipped;
      if (!load_keys(b, key, lesser(kStrip, end - key))) continue;
      meet(first, skipped, count, [&](int32_t query) { take(query, key); });
    }
  }

  void write_best(Shortlist& list, int64_t b, int32_t row) const {
    list.thin_out();
    for (int32_t j = 0; j < p_.top_k; ++j) {
      *p_.indices.at<int32_t>(b, 0, row, j) =
          j < list.count() ? static_cast<int32_t>(list.keys()[j]) : -1;
    }
  }

  void write_all(int64_t b, int32_t first, int32_t count) const {
    for (int32_t row = first; row < first + count; ++row) {
      int32_t j = 0;
      for (int32_t key = 0; key < p_.reach(row); ++key) {
        if (is_shown(b, key)) *p_.indices.at<int32_t>(b, 0, row, j++) = key;
      }
      for (; j < p_.top_k; ++j) *p_.indices.at<int32_t>(b, 0, row, j) = -1;
    }
  }

  bool is_shown(int64_t b, int32_t key) const {
    return !p_.key_mask || p_.key_mask.flag(b, 0, 0, key);
  }

  // relu(scale * x) is |scale| * relu(x) or relu(-x), and that factor changes no order.
  void load_queries(int64_t b, int32_t first, int32_t count) {
    const double scale = p_.scale;
    for (int64_t row = 0; row < int64_t{count} * p_.heads; ++row) {
      const int64_t offset = p_.q.offset(b, row % p_.heads, first + row / p_.heads);
      load_rows({p_.q, &offset, 1, p_.head_dim}, q_.from(row));
      if (scale < 0) mix_rows(q_[row], -1, q_[row], 0, kZeros[0], p_.head_dim);
      pair_columns(q_.from(row), q_.from(row), 1, round_up(p_.head_dim, kLanes));
      weights_[row] =
          scale == 0 ? 0 : *p_.weights.at<Real>(b, row % p_.heads, first + row / p_.heads);
    }
  }

  /// False if all are hidden.
  bool load_keys(int64_t b, int32_t first, int count) {
    bool some = false;
    for (int i = 0; i < kStrip; ++i) {
      shown_[i] = i < count && is_shown(b, first + i) ? first + i : kHighestRank;
      some |= shown_[i] != kHighestRank;
    }
    if (!some) return false;
    const int width = round_up(p_.head_dim, kLanes);
    transpose(pair_columns(key_rows(b, first, count), k_rows_, kStrip, width), k_, kStrip,
              width / kPair);
    ahead_.clear();
    ahead_.push(p_.k, b, 0, nullptr, first + count, lesser(kStrip, p_.keys - first - count),
                p_.head_dim);
    return true;
  }

  /// A short strip is filled up with its last key.
  Tile key_rows(int64_t b, int32_t first, int count) const {
    if (count == kStrip && lies_like_a_tile(p_.k, p_.head_dim)) {
      return {p_.k.at<Real>(b, 0, first, 0), p_.k.row};
    }
    int64_t offsets[kStrip];
    for (int i = 0; i < kStrip; ++i) offsets[i] = p_.k.offset(b, 0, first + lesser(i, count - 1));
    load_rows({p_.k, offsets, kStrip, p_.head_dim}, k_rows_);
    return k_rows_;
  }

  void meet(int32_t first, int32_t skipped, int32_t count, const auto& take) {
    const int32_t heads = p_.heads;
    const int64_t end = int64_t{count} * heads;
    int64_t row = int64_t{skipped} * heads;
    int64_t start = row - kRows;  // The row at which `products_` start.
    for (int32_t query = skipped; query < count; ++query) {
      Vec scores[kStripVectors] = {};
      for (int32_t head = 0; head < heads; ++head, ++row) {
        if (row == start + kRows) {
          start = row;
          multiply(
              by_rows(q_.from(row)), k_, products_,
              {static_cast<int>(lesser<int64_t>(kRows, end - row)), kStrip, p_.head_dim, &ahead_});
        }
        const Vec weight = splat(weights_[row]);
#pragma GCC unroll 4
        for (int v = 0; v < kStripVectors; ++v) {
          const Vec x = load(products_[row - start] + v * kLanes);
          scores[v] = fma(x < 0 ? Vec{} : x, weight, scores[v]);
        }
      }
      const Int reach = p_.reach(first + query);
#pragma GCC unroll 4
      for (int v = 0; v < kStripVectors; ++v) {
        store(ranks_ + v * kLanes,
              load<Ints>(shown_ + v * kLanes) < reach ? rank_of(scores[v]) : Ints{} + kNoRank);
      }
      take(query);
    }
  }

  const TopKeysProblem& p_;
  Tile q_;         // A row for each query and head,
  Real* weights_;  // as has this.
  Tile k_rows_;
  Tile k_;
  Tile products_;
  Int* ranks_;
  Int* shown_;  // Each key's index, or kHighestRank if it is hidden.
  Shortlist* lists_;
  PrefetchQueue ahead_;
};

/// The rows of a run stay in the second-level cache, and pay for transposing the keys.
int32_t run_length(const TopKeysProblem& p, int64_t most) {
  constexpr int64_t kRunBytes = 384 << 10;
  constexpr int64_t kLongestRun = 128;
  const int64_t query_bytes =
      greater<int64_t>(p.heads, 1) * tile_stride(p.head_dim) * int64_t{sizeof(Real)};
  return static_cast<int32_t>(clamped<int64_t>(lesser(kRunBytes / query_bytes, most), 1,
                                               lesser<int64_t>(kLongestRun, p.queries)));
}

void split_keys(const TopKeysProblem& p, int workers, Call& call) {
  const int32_t run = run_length(p, p.queries);
  const int32_t runs = ceil_div(p.queries, run);
  const int32_t keys = round_up(p.keys, kStrip);
  const int64_t rows = p.batch * p.queries;
  const RankTable table = {call.allocate<Int>(rows * keys), p.queries, keys};
  const int64_t strips = keys / kStrip;
  const int64_t splits =
      lesser<int64_t>(keys / kLeastSplit, int64_t{4} * workers / (p.batch * runs));
  const auto key_at = [&](int64_t i) { return static_cast<int32_t>(strips * i / splits * kStrip); };
  auto* team = make_workers<Indexer>(call, workers, p, run);
  call.for_each(workers, p.batch * runs * splits, [&](int worker, int64_t task) {
    const auto first = static_cast<int32_t>(task / splits % runs * run);
    team[worker].rank(task / splits / runs, first, lesser(run, p.queries - first),
                      key_at(task % splits), key_at(task % splits + 1), table);
  });
  call.for_each(static_cast<int>(rows), rows, [&](int worker, int64_t row) {
    team[worker].choose(row / p.queries, static_cast<int32_t>(row % p.queries), table);
  });
}

void top_keys(const TopKeysProblem& p, Call& call) {
  const double cost =
      static_cast<double>(p.batch) * p.queries * p.keys * (p.heads * (p.head_dim + 2.0) + 32);
  const int64_t rows = p.batch * p.queries;
  const int64_t most_splits = p.keys > p.top_k ? greater(p.keys / kLeastSplit, 1) : 1;
  const int workers = call.workers_for(rows * most_splits, cost);
  if (workers > rows) return split_keys(p, workers, call);
  const int32_t run = run_length(p, ceil_div(rows, int64_t{4} * workers));
  const int32_t runs = ceil_div(p.queries, run);
  auto* team = make_workers<Indexer>(call, workers, p, run);
  call.for_each(workers, p.batch * runs, [&](int worker, int64_t task) {
    const int32_t first = (runs - 1 - static_cast<int32_t>(task % runs)) * run;
    team[worker].run(task / runs, first, lesser(run, p.queries - first));
  });
}

}  // namespace

template <>
TopKeysKernels kernels() {
  return {top_keys};
}

}  // namespace attention_grid::cpu::AG_TARGET
