#include "backend/cuda/common/elements.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm90/schedule.h"

namespace attention_grid::cuda::sm90 {
namespace {

/// What a cohort may stream: each half of the L2 cache keeps its own copy of what it serves.
constexpr int64_t kCohortBytes = 32 << 20;

constexpr int kWarpsPerTile = 4;

/// Marks the key tiles that each query tile visits, and the keys that it sees.
struct Prepass {
  Plan plan;
  Schedule s;
  int32_t heads;

  AG_DEVICE void operator()(int64_t thread) const {
    int64_t b = thread / 32;
    const int32_t warp = take_axis(b, kWarpsPerTile);
    const int32_t tile = take_axis(b, ceil_div(plan.queries, s.tiling.queries));
    const int32_t h = take_axis(b, heads);
    const Span slots = slots_of(tile, s.tiling.queries, plan.queries);
    const Reach reach = reach_of(plan, b, h, slots);
    const Span words = tiles_of(reach.extent(), 32 * s.tiling.keys);
    for (int32_t word = words.begin + warp; word < words.end; word += kWarpsPerTile) {
      const int32_t key_tile = 32 * word + ptx::lane();
      const Span keys{key_tile * s.tiling.keys, (key_tile + 1) * s.tiling.keys};
      const Cover cover = with_cells(reach.cover(keys), plan, b, h, slots, keys);
      TileBits bits{ptx::ballot(cover != Cover::none), ptx::ballot(cover == Cover::all)};
      if (cover == Cover::all) {
        for (int32_t key = keys.begin; key < keys.end; key += 32) s.seen.at(b, h)[key / 32] = ~0U;
      }
      for (uint32_t rest = bits.visited & ~bits.full; rest != 0; rest &= rest - 1) {
        const int bit = __ffs(static_cast<int>(rest)) - 1;
        if (!mark_seen(b, h, slots, 32 * word + bit)) bits.visited ^= 1U << bit;
      }
      if (ptx::lane() == 0) {
        s.by_query.at(b, h)[int64_t{tile} * s.key_words + word] = bits;
        if (!s.by_key) atomicAdd(s.lengths.at(b, h) + tile, __popc(bits.visited));
      }
      if (s.by_key && (bits.visited >> ptx::lane() & 1) != 0) {
        TileBits& across = s.by_key.at(b, h)[int64_t{key_tile} * s.query_words + tile / 32];
        atomicOr(&across.visited, 1U << tile % 32);
        if (cover == Cover::all) atomicOr(&across.full, 1U << tile % 32);
        atomicAdd(s.lengths.at(b, h) + key_tile, 1);
      }
    }
  }

  /// Returns whether the slots see any key of the tile. A warp-wide call.
  AG_DEVICE bool mark_seen(int64_t b, int32_t h, Span slots, int32_t key_tile) const {
    const int32_t cells = s.tiling.keys / kCell;
    bool any = false;
    for (int32_t cell = key_tile * cells; cell < (key_tile + 1) * cells; ++cell) {
      uint64_t bits = 0;
      for (int32_t slot = slots.begin + ptx::lane(); slot < slots.end; slot += 32) {
        bits |= visible_bits(plan, b, h, slot, plan.row_spans(b, h, slot), cell);
      }
      AG_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t seen = ptx::warp_or(static_cast<uint32_t>(bits >> 32 * half));
        if (seen != 0 && ptx::lane() == 0) atomicOr(s.seen.at(b, h) + 2 * cell + half, seen);
        any = any || seen != 0;
      }
    }
    return any;
  }
};

/// One thread for each item. The items of a warp stay in order within their class.
struct Classify {
  Schedule s;

  AG_DEVICE void operator()(int64_t thread) const {
    const auto index = static_cast<int32_t>(thread);
    int own = kLengthClasses;
    if (index < s.items) {
      const Item item = item_at(s, index / s.outer_tiles, tile_of_rank(s, index % s.outer_tiles));
      const int32_t length = s.lengths.at(item.batch, item.head)[item.tile];
      own = greater(kLengthClasses - 1 - highest_bit(length | 1), 0);
    }
    const uint32_t peers = ptx::match(own);
    const int before = __popc(peers & ((1U << ptx::lane()) - 1));
    const bool leads = before == 0 && index < s.items;
    const int32_t first = ptx::from_lane(leads ? atomicAdd(s.class_sizes + own, __popc(peers)) : 0,
                                         __ffs(static_cast<int>(peers)) - 1);
    if (index < s.items) s.classes[int64_t{own} * s.items + first + before] = index;
  }
};

void prepass(const Problem& problem, Schedule& s, Call& call) {
  const Plan& plan = problem.plan;
  const int64_t batch =
      (plan.spans.batch | plan.cells.batch | plan.lengths.batch) != 0 ? problem.batch : 1;
  const int32_t heads = (plan.spans.head | plan.cells.head) != 0 ? problem.heads : 1;
  const int64_t query_tiles = ceil_div(plan.queries, s.tiling.queries);
  const int64_t key_tiles = ceil_div(plan.keys, s.tiling.keys);
  s.key_words = static_cast<int32_t>(ceil_div<int64_t>(key_tiles, 32));
  s.query_words = static_cast<int32_t>(ceil_div<int64_t>(query_tiles, 32));

  // All that starts at zero is cut from one block, so that one command clears it.
  const int64_t by_query = query_tiles * s.key_words;
  const int64_t by_key = s.tiling.keys_outer ? key_tiles * s.query_words : 0;
  const int64_t seen = key_tiles * s.tiling.keys / 32;
  const int64_t words = 2 * (by_query + by_key) + s.outer_tiles + seen;
  int32_t* rest = allocate_zeros<int32_t>(batch * heads * words + kLengthClasses + 1, call);
  const auto cut = [&]<class T>(Table<T>& table, int64_t size) {
    table = {reinterpret_cast<T*>(rest), batch > 1 ? heads * size : 0, heads > 1 ? size : 0};
    rest = reinterpret_cast<int32_t*>(table.data + batch * heads * size);
  };
  cut(s.by_query, by_query);
  if (s.tiling.keys_outer) cut(s.by_key, by_key);
  cut(s.lengths, s.outer_tiles);
  cut(s.seen, seen);
  s.class_sizes = rest;
  s.tickets = rest + kLengthClasses;
  for_each(batch * heads * query_tiles * kWarpsPerTile * 32, call, Prepass{plan, s, heads});
}

}  // namespace

Schedule make_schedule(const Problem& problem, Tiling tiling, int64_t unit_bytes, bool in_key_order,
                       Call& call) {
  const Plan& plan = problem.plan;
  Schedule s;
  s.tiling = tiling;
  s.outer_tiles =
      tiling.keys_outer ? ceil_div(plan.keys, tiling.keys) : ceil_div(plan.queries, tiling.queries);
  s.group = problem.group();
  s.head_groups = problem.heads / tiling.head_group;
  s.units = static_cast<int32_t>(problem.batch * s.head_groups * tiling.slices);
  s.items = s.units * s.outer_tiles;
  s.blocks = lesser(s.items, limits_of(call.device()).multiprocessors);
  // The last cohort has two items for each block or more, so that short ones fill up its end.
  const int64_t least = ceil_div(2 * s.blocks - s.blocks / 8, s.outer_tiles);
  s.cohort =
      static_cast<int32_t>(lesser<int64_t>(greater(kCohortBytes / unit_bytes, least), s.units));

  s.reserved = in_key_order ? 0 : s.blocks;
  const bool shared = s.items > s.reserved;
  if (plan.spans || plan.cells) {
    prepass(problem, s, call);
    if (shared && !in_key_order) {
      s.classes = call.allocate<int32_t>(int64_t{kLengthClasses} * s.items);
      for_each(round_up(s.items, 32), call, Classify{s});
    }
  } else if (shared) {
    s.tickets = allocate_zeros<int32_t>(1, call);
  }
  return s;
}

}  // namespace attention_grid::cuda::sm90
