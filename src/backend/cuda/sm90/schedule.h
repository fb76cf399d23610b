// Which block does what, and when.
//
// An *item* is one outer tile, of queries forward and of keys backward, with all the inner tiles
// that share a visible pair with it. Blocks stay for the whole kernel and draw tickets for items,
// the longest first. A band needs no table for this; any other plan gets one from a prepass.
#pragma once

#include "backend/cuda/common/tiles.h"
#include "backend/cuda/sm90/pipeline.h"
#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda::sm90 {

struct Tiling {
  int32_t queries = 0;  ///< Slots in a tile.
  int32_t keys = 0;
  bool keys_outer = false;
  int32_t head_group = 1;  ///< The query heads that an item covers, one after another.
  int32_t slices = 1;      ///< The items that share the columns of an outer tile.
};

/// One bit for each of 32 inner tiles.
struct alignas(8) TileBits {
  uint32_t visited = 0;
  uint32_t full = 0;  ///< All pairs are visible.
};

inline constexpr int kLengthClasses = 16;

struct Schedule {
  Tiling tiling;
  int32_t outer_tiles = 0;
  int32_t group = 1;
  int32_t head_groups = 0;  ///< In a batch entry.
  int32_t units = 0;        ///< Batch entries times head groups times slices.
  int32_t items = 0;
  int32_t blocks = 0;

  /// Each block starts with the ticket of its own index if that is below `reserved`. Items that
  /// wait for earlier ones reserve none, since a block may not start before the others end.
  int32_t reserved = 0;
  int32_t* tickets = nullptr;  ///< The number drawn; absent when all are reserved.

  /// Without `classes`, this many units run side by side, tile by tile: enough to end together, and
  /// few enough for their inner tiles to stay in L2.
  int32_t cohort = 1;

  // From the prepass; absent for a band.
  int32_t key_words = 0;
  int32_t query_words = 0;
  Table<TileBits> by_query;  ///< [query tiles][key_words].
  Table<TileBits> by_key;    ///< [key tiles][query_words], when the keys are outer.
  Table<int32_t> lengths;    ///< [outer_tiles]: the number of inner tiles.
  Table<uint32_t> seen;      ///< One bit for each key slot that some query sees.

  /// [kLengthClasses][items]: the items by the logarithm of their length, longest first. Classes
  /// this coarse keep neighbours together, which read the same inner tiles.
  int32_t* classes = nullptr;
  int32_t* class_sizes = nullptr;
};

/// `unit_bytes` is what the items of one unit stream through L2. With `in_key_order`, no key tile
/// is drawn before the earlier ones of its unit.
Schedule make_schedule(const Problem& problem, Tiling tiling, int64_t unit_bytes, bool in_key_order,
                       Call& call);

AG_DEVICE int highest_bit(uint32_t bits) { return 31 - __clz(static_cast<int>(bits)); }

struct Item {
  int32_t batch;
  int32_t head;  ///< The first of its query heads.
  int32_t kv_head;
  int32_t slice;
  int32_t tile;
};

AG_DEVICE Item item_at(const Schedule& s, uint32_t unit, int32_t tile) {
  const uint32_t head_group = unit / s.tiling.slices;
  const uint32_t head = head_group % s.head_groups * s.tiling.head_group;
  return {static_cast<int32_t>(head_group / s.head_groups), static_cast<int32_t>(head),
          static_cast<int32_t>(head / s.group), static_cast<int32_t>(unit % s.tiling.slices), tile};
}

/// Under a causal mask the last queries and the first keys have the most work.
AG_DEVICE int32_t tile_of_rank(const Schedule& s, int32_t rank) {
  return s.tiling.keys_outer ? rank : s.outer_tiles - 1 - rank;
}

/// A warp-wide call.
AG_DEVICE Item item_of_ticket(const Schedule& s, uint32_t ticket) {
  if (s.classes != nullptr) {
    const uint32_t size = ptx::lane() < kLengthClasses ? s.class_sizes[ptx::lane()] : 0;
    const int32_t* list = s.classes;
    for (uint32_t rest = ptx::ballot(size != 0);; rest &= rest - 1) {
      const int own = __ffs(static_cast<int>(rest)) - 1;
      const uint32_t count = ptx::from_lane(size, own);
      list = s.classes + int64_t{own} * s.items;
      if (ticket < count) break;
      ticket -= count;
    }
    const uint32_t index = list[ticket];
    return item_at(s, index / s.outer_tiles, tile_of_rank(s, index % s.outer_tiles));
  }
  // Cohorts are counted from the end, so that the last, which decides the finish, is whole.
  const uint32_t later = (s.items - 1 - ticket) / (s.cohort * s.outer_tiles);
  const int32_t end = s.units - later * s.cohort;
  const int32_t begin = greater(end - s.cohort, 0);
  const uint32_t index = ticket - begin * s.outer_tiles;
  return item_at(s, begin + index % (end - begin), tile_of_rank(s, index / (end - begin)));
}

/// The producer's items, in shared memory: it has too few registers to keep one, or the pointers
/// that the compiler would derive from it. Its first warp draws them.
class Agenda {
 public:
  /// Fetches the item of the block's job number `job`.
  AG_DEVICE void draw(const Schedule& s, uint32_t job) {
    if (warp_index() != 0) return;
    auto ticket = static_cast<int32_t>(blockIdx.x);
    if (job > 0 || ticket >= s.reserved) {
      const bool draws = s.tickets != nullptr && ptx::lane() == 0;
      ticket = s.reserved + uniform(draws ? atomicAdd(s.tickets, 1) : 0);
    }
    const Item item = ticket < s.items ? item_of_ticket(s, ticket) : Item{0, 0, 0, 0, -1};
    if (ptx::lane() == 0) items_[job % 4] = item;
  }

  /// Makes a draw known to all producer threads, and returns whether it brought work.
  AG_DEVICE bool publish(uint32_t job) const {
    ptx::named_sync(kProducerBarrier, kGroupThreads);
    return uniform((*this)[job].tile) >= 0;
  }

  AG_DEVICE const Item& operator[](uint32_t job) const { return items_[job % 4]; }

 private:
  Item items_[4];  ///< The next, the current and the last are in use at once.
};

AG_DEVICE Span slots_of(int32_t tile, int32_t size, int32_t count) {
  return {tile * size, lesser((tile + 1) * size, count)};
}

/// The row of a key slot, or -1 if no query sees it.
AG_DEVICE int32_t seen_key_row(const Plan& plan, const Schedule& s, int32_t b, int32_t h,
                               int32_t slot) {
  if (slot >= plan.keys) return -1;
  const int32_t row = plan.key_row(b, h, slot);
  const bool seen = s.seen ? (s.seen.at(b, h)[slot / 32] >> slot % 32 & 1) != 0
                           : band_reach(plan, b, {0, plan.queries}).any.near.holds(slot);
  return seen ? row : -1;
}

/// How many earlier key tiles add to the gradient of a query tile. A warp-wide call.
template <int kQueries, int kKeys>
AG_DEVICE int32_t earlier_visits(const Plan& plan, const Schedule& s, int32_t b, int32_t h,
                                 int32_t query_tile, int32_t key_tile) {
  if (!s.by_query) {
    const Reach reach = band_reach(plan, b, slots_of(query_tile, kQueries, plan.queries));
    return key_tile - reach.any.near.begin / kKeys;
  }
  const TileBits* words = s.by_query.at(b, h) + int64_t{query_tile} * s.key_words;
  int32_t count = 0;
  AG_NO_UNROLL
  for (int32_t word = ptx::lane(); 32 * word < key_tile; word += 32) {
    count += __popc(words[word].visited << greater(32 * (word + 1) - key_tile, 0));
  }
  return ptx::warp_sum(count);
}

/// The inner tiles of an item. Keys go up. Queries go down, so that each key tile comes to a query
/// tile after the one before it has, and an ordered sum of dq seldom waits.
template <int kQueries, int kKeys, bool kKeysOuter>
class Walk {
 public:
  AG_DEVICE Walk(const Plan& plan, const Schedule& s, const Item& item) {
    if (s.by_query) {
      left_ = uniform(s.lengths.at(item.batch, item.head)[item.tile]);
      cursor_ = kKeysOuter ? s.query_words : -1;
      return;
    }
    if constexpr (kKeysOuter) {
      const Span keys = slots_of(item.tile, kKeys, plan.length(item.batch));
      const int32_t first = keys.begin - plan.position(item.batch, 0);
      const int32_t last = first + (keys.end - 1 - keys.begin);
      const Span any = overlap({first - plan.right, last + plan.left + 1}, {0, plan.queries});
      const Span every = overlap({last - plan.right, first + plan.left + 1}, {0, plan.queries});
      start_band(plan, keys.empty() ? Span{} : any, keys.end - keys.begin < kKeys ? Span{} : every,
                 kQueries);
    } else {
      const Reach reach = band_reach(plan, item.batch, slots_of(item.tile, kQueries, plan.queries));
      start_band(plan, reach.any.near, reach.every.near, kKeys);
    }
  }

  AG_DEVICE int32_t left() const { return left_; }

  /// A warp-wide call, while tiles are left().
  AG_DEVICE Tile next(const Schedule& s, const Item& item) {
    constexpr int kDirection = kKeysOuter ? -1 : 1;
    --left_;
    if (!s.by_query) {
      const uint32_t tile = cursor_ += kDirection;
      return {cursor_, bits_.visited <= tile && tile < bits_.full};
    }
    while (uniform(bits_.visited) == 0) {
      const int32_t words = kKeysOuter ? s.query_words : s.key_words;
      const TileBits* row = (kKeysOuter ? s.by_key : s.by_query).at(item.batch, item.head) +
                            int64_t{item.tile} * words;
      const int32_t word = cursor_ + kDirection * (1 + ptx::lane());
      const TileBits own = Span{0, words}.holds(word) ? row[word] : TileBits{};
      const int nearest = __ffs(static_cast<int>(ptx::ballot(own.visited != 0) | 1U << 31)) - 1;
      cursor_ += kDirection * (1 + nearest);
      bits_ = {ptx::from_lane(own.visited, nearest), ptx::from_lane(own.full, nearest)};
    }
    const auto visited = static_cast<int>(bits_.visited);
    const int bit = kKeysOuter ? highest_bit(bits_.visited) : __ffs(visited) - 1;
    bits_.visited ^= 1U << bit;
    return {32 * cursor_ + bit, (bits_.full >> bit & 1) != 0};
  }

 private:
  /// `any` are the inner slots that meet some outer slot, and `every` those that meet all.
  AG_DEVICE void start_band(const Plan& plan, Span any, Span every, int32_t size) {
    const Span tiles = plan.left + plan.right < 0 ? Span{} : tiles_of(any, size);
    left_ = uniform(tiles.end - tiles.begin);
    cursor_ = kKeysOuter ? tiles.end : tiles.begin - 1;
    if (every.empty()) return;
    bits_ = {ceil_div<uint32_t>(every.begin, size), static_cast<uint32_t>(every.end) / size};
  }

  int32_t left_;
  int32_t cursor_;  ///< The latest word from the prepass, or the latest tile of a band.

  /// What is left of that word. To save the producer's few registers, a band keeps the first and
  /// the end of its full tiles here.
  TileBits bits_;
};

}  // namespace attention_grid::cuda::sm90
