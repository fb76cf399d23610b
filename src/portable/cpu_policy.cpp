#include "portable/cpu_policy.h"

#include <array>
#include <bit>
#include <numeric>
#include <utility>

namespace attention_grid {
namespace {

constexpr int kDigitBits = 10;
constexpr int kDigits = 1 << kDigitBits;

// One stable pass of a radix sort, over digits below `digits`.
template <class Digit>
void distribute(const int32_t* from, int32_t* to, int32_t count, int digits, const Digit& digit) {
  std::array<int32_t, kDigits> places;
  std::fill_n(places.begin(), digits, 0);
  for (int32_t column = 0; column < count; ++column) ++places[digit(column)];
  std::exclusive_scan(places.begin(), places.begin() + digits, places.begin(), 0);
  for (int32_t i = 0; i < count; ++i) to[places[digit(from[i])]++] = from[i];
}

}  // namespace

void CpuPolicy::sort_row(const RowKeys& keys, int32_t count, const Sorted& sorted) {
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
      distribute(order, spare, count, kDigits,
                 [&](int32_t column) { return offset(keys.ids[column]) >> shift & (kDigits - 1); });
      std::swap(order, spare);
    }
    if (shown != count || (first != 0 && first != count)) {
      distribute(order, spare, count, kTiers, [&](int32_t column) { return keys.tiers[column]; });
      std::swap(order, spare);
    }
    if (order != sorted.columns) std::copy_n(order, count, sorted.columns);
  }
  if (sorted.ids == nullptr) return;
  for (int32_t i = 0; i < count; ++i) sorted.ids[i] = keys.ids[sorted.columns[i]];
}

}  // namespace attention_grid
