#include "backend/cpu/policy.h"

#include <array>
#include <bit>
#include <numeric>
#include <utility>

namespace attention_grid::cpu {
namespace {

constexpr int kDigitBits = 10;
constexpr int kDigits = 1 << kDigitBits;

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

}  // namespace

void Policy::sort_row(const RowKeys& keys, int32_t count, const Sorted& sorted) {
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
  int32_t* spare = keys.spare;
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

}  // namespace attention_grid::cpu
