// A worker sorts a row by radix. With far more workers than rows, each sorts a *piece* of a row,
// and the pieces are merged.
#include "backend/cpu/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "plan/bits.h"

namespace attention_grid::cpu {
namespace {

constexpr int kDigitBits = 10;
constexpr int kDigits = 1 << kDigitBits;

constexpr int32_t kLeastPiece = 512;
constexpr int64_t kFewestPieces = 4;  // Merging fewer costs about as much as they save.

// One stable pass of a radix sort.
template <class Digit>
void distribute(const int32_t* from, int32_t* to, int32_t count, const Digit& digit) {
  std::array<int32_t, kDigits> places = {};
  for (int32_t column = 0; column < count; ++column) ++places[digit(column)];
  std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
  for (int32_t i = 0; i < count; ++i) to[places[digit(from[i])]++] = from[i];
}

// The same by tier. Counters in memory would make each step wait for the last one's store.
void separate_tiers(const int32_t* from, int32_t* to, int32_t count, const uint8_t* tiers,
                    const SortSummary& summary) {
  static_assert(kTiers == 3);
  int32_t first = 0;
  int32_t second = summary.first_tier_end;
  int32_t third = summary.second_tier_end;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t in_second = tiers[from[i]] & 1;
    const int32_t in_third = tiers[from[i]] >> 1;
    to[first + ((second - first) & -in_second) + ((third - first) & -in_third)] = from[i];
    first += 1 - in_second - in_third;
    second += in_second;
    third += in_third;
  }
}

void sort_keys(const SortKeys& keys, int32_t* spare, const Sorted& sorted) {
  const int32_t count = keys.count;
  int32_t shown = 0;
  int32_t first = 0;
  int64_t low = INT64_MAX;
  int64_t high = INT64_MIN;
  bool in_order = true;
  for (int32_t i = 0; i < count; ++i) {
    in_order = in_order && (i == 0 || std::pair(keys.tiers[i - 1], keys.ids[i - 1]) <=
                                          std::pair(keys.tiers[i], keys.ids[i]));
    const bool left_out = keys.tiers[i] == kTiers - 1;
    first += keys.tiers[i] == 0 ? 1 : 0;
    shown += left_out ? 0 : 1;
    low = left_out ? low : std::min(low, keys.ids[i]);
    high = left_out ? high : std::max(high, keys.ids[i]);
  }
  *sorted.summaries = {first, shown, in_order ? 1 : 0};

  int32_t* order = sorted.columns;
  std::iota(order, order + count, 0);
  if (!in_order) {
    const auto offset = [&](int64_t id) {
      return static_cast<uint64_t>(id) - static_cast<uint64_t>(low);
    };
    for (int shift = 0; shift < static_cast<int>(std::bit_width(offset(high)));
         shift += kDigitBits) {
      distribute(order, spare, count,
                 [&](int32_t column) { return offset(keys.ids[column]) >> shift & (kDigits - 1); });
      std::swap(order, spare);
    }
    if (shown != count || (first != 0 && first != count)) {
      separate_tiers(order, spare, count, keys.tiers, *sorted.summaries);
      std::swap(order, spare);
    }
    if (order != sorted.columns) std::copy_n(order, count, sorted.columns);
  }
  if (sorted.ids == nullptr) return;
  for (int32_t i = 0; i < count; ++i) sorted.ids[i] = keys.ids[sorted.columns[i]];
}

/// Each worker's room for up to `most` keys.
class Sorter {
 public:
  Sorter(const SortSource& source, int workers, int64_t most, Call& call)
      : source_(source),
        most_(most),
        tiers_(call.allocate<uint8_t>(workers * most)),
        ids_(call.allocate<int64_t>(workers * most)),
        spare_(call.allocate<int32_t>(workers * most)) {}

  /// Sorts `count` columns from `first` on, and returns their keys in the original order.
  SortKeys run(int worker, int64_t row, int32_t first, int32_t count, const Sorted& sorted) const {
    const SortKeys keys = {tiers_ + worker * most_, ids_ + worker * most_, count};
    source_.read(source_.state, row, first, keys);
    sort_keys(keys, spare_ + worker * most_, sorted);
    return keys;
  }

 private:
  const SortSource& source_;
  int64_t most_;
  uint8_t* tiers_;
  int64_t* ids_;
  int32_t* spare_;
};

struct Item {
  int64_t id;
  int32_t tier;
  int32_t column;

  bool precedes(const Item& other) const {
    return tier == other.tier ? id < other.id : tier < other.tier;
  }
};

/// Calls `put(place, item)` for some places of the stable merge of two neighbouring sorted runs.
template <class Put>
void merge(const Item* items, Span left, Span right, Span places, const Put& put) {
  const int32_t passed = places.begin - left.begin;
  const Span possible = {greater(passed - (right.end - right.begin), 0),
                         lesser(passed, left.end - left.begin)};
  const int32_t from_left = first_where(possible, [&](int32_t i) {
    return items[right.begin + passed - 1 - i].precedes(items[left.begin + i]);
  });
  int32_t i = left.begin + from_left;
  int32_t j = right.begin + passed - from_left;
  for (int32_t place = places.begin; place < places.end; ++place) {
    const bool overtakes = i == left.end || (j < right.end && items[j].precedes(items[i]));
    put(place, items[overtakes ? j : i]);
    i += overtakes ? 0 : 1;
    j += overtakes ? 1 : 0;
  }
}

void sort_in_pieces(const SortSource& source, int32_t size, int workers, const Sorted& sorted,
                    Call& call) {
  const int32_t columns = source.columns;
  const int64_t pieces = ceil_div(columns, size);
  const int64_t tasks = source.rows * pieces;
  const auto columns_of = [=](int64_t piece, int64_t count) {
    return Span{static_cast<int32_t>(lesser<int64_t>(piece * size, columns)),
                static_cast<int32_t>(lesser<int64_t>((piece + count) * size, columns))};
  };
  const Sorter sorter(source, workers, size, call);
  Item* items = call.allocate<Item>(source.rows * columns);
  Item* merged = call.allocate<Item>(source.rows * columns);
  auto* summaries = call.allocate<SortSummary>(tasks);
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    const Span own = columns_of(task % pieces, 1);
    const int64_t start = task / pieces * columns + own.begin;
    int32_t* order = sorted.columns + start;
    const SortKeys keys = sorter.run(worker, task / pieces, own.begin, own.end - own.begin,
                                     {order, nullptr, summaries + task});
    for (int32_t i = 0; i < keys.count; ++i) {
      items[start + i] = {keys.ids[order[i]], keys.tiers[order[i]], own.begin + order[i]};
    }
  });

  std::fill_n(sorted.summaries, source.rows, SortSummary{0, 0, 1});
  for (int64_t task = 0; task < tasks; ++task) {
    SortSummary& total = sorted.summaries[task / pieces];
    const Item* first = items + task / pieces * columns + task % pieces * size;
    total.first_tier_end += summaries[task].first_tier_end;
    total.second_tier_end += summaries[task].second_tier_end;
    total.in_order &= summaries[task].in_order;
    if (task % pieces > 0 && first->precedes(first[-1])) total.in_order = 0;
  }

  for (int64_t run = 1; run < pieces; run *= 2, std::swap(items, merged)) {
    call.for_each(workers, tasks, [&](int /*worker*/, int64_t task) {
      const int64_t start = task / pieces * columns;
      const int64_t left = task % pieces / (2 * run) * (2 * run);
      const auto merge_into = [&](const auto& put) {
        merge(items + start, columns_of(left, run), columns_of(left + run, run),
              columns_of(task % pieces, 1), put);
      };
      if (2 * run < pieces) {
        return merge_into([to = merged + start](int32_t i, const Item& item) { to[i] = item; });
      }
      merge_into([&](int32_t i, const Item& item) {
        sorted.columns[start + i] = item.column;
        if (sorted.ids != nullptr) sorted.ids[start + i] = item.id;
      });
    });
  }
}

}  // namespace

void sort_rows(const SortSource& source, const Sorted& sorted, Call& call) {
  const int64_t rows = source.rows;
  const int32_t columns = source.columns;
  const int64_t most_pieces = greater(columns / kLeastPiece, 1);
  int workers = call.workers_for(rows * most_pieces, 200.0 * static_cast<double>(rows * columns));
  const Call::Scope scope(call);
  if (const int64_t pieces = workers / rows; pieces >= kFewestPieces) {
    const auto size = static_cast<int32_t>(ceil_div<int64_t>(columns, pieces));
    return sort_in_pieces(source, size, workers, sorted, call);
  }
  workers = static_cast<int>(lesser<int64_t>(workers, rows));
  const Sorter sorter(source, workers, columns, call);
  call.for_each(workers, rows, [&](int worker, int64_t row) {
    const int64_t start = row * columns;
    sorter.run(worker, row, 0, columns,
               {sorted.columns + start, sorted.ids != nullptr ? sorted.ids + start : nullptr,
                sorted.summaries + row});
  });
}

}  // namespace attention_grid::cpu
