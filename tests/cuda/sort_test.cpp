#include "backend/cuda/sort.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <span>
#include <tuple>

#include "backend/backend.h"
#include "support/device.h"
#include "support/tensor.h"

namespace attention_grid::test {
namespace {

/// Ids of `id_bits` bits around 0, in the first `tiers` tiers.
class CudaSort : public testing::TestWithParam<std::tuple<int32_t, int, int32_t>> {};

TEST_P(CudaSort, EqualsAStableSort) {
  const auto [columns, id_bits, tiers] = GetParam();
  std::mt19937_64 bits(columns + id_bits);
  std::vector<cuda::SortEntry> entries(2 * static_cast<std::size_t>(columns));
  for (std::size_t n = 0; n < entries.size(); ++n) {
    const auto tier = static_cast<int32_t>(bits() % tiers);
    const bool has_id = id_bits > 0 && tier < kTiers - 1;
    const int64_t id = has_id ? static_cast<int64_t>(bits()) >> (64 - id_bits) : 0;
    entries[n] = {id, tier, static_cast<int32_t>(n % columns)};
  }
  PoisoningAllocator allocator;
  Call call = Backend::begin({.allocator = &allocator}, test_device());
  const Sorted sorted{call.allocate<int32_t>(2 * columns + 1),
                      call.allocate<int64_t>(2 * columns + 1), call.allocate<SortSummary>(2)};
  auto* copy = call.allocate<cuda::SortEntry>(2 * columns + 1);
  std::ranges::copy(entries, copy);
  cuda::sort_rows(copy, 2, columns, sorted, call);
  synchronize();

  const auto before = [](const cuda::SortEntry& a, const cuda::SortEntry& b) {
    return std::tie(a.tier, a.id) < std::tie(b.tier, b.id);
  };
  for (int64_t row = 0; row < 2; ++row) {
    std::vector own(entries.begin() + row * columns, entries.begin() + (row + 1) * columns);
    const SortSummary summary = sorted.summaries[row];
    EXPECT_EQ(summary.in_order != 0, std::is_sorted(own.begin(), own.end(), before));
    EXPECT_EQ(summary.first_tier_end, std::ranges::count(own, 0, &cuda::SortEntry::tier));
    EXPECT_EQ(summary.second_tier_end,
              columns - std::ranges::count(own, 2, &cuda::SortEntry::tier));
    std::stable_sort(own.begin(), own.end(), before);
    EXPECT_TRUE(std::ranges::equal(std::span(sorted.columns + row * columns, columns), own, {}, {},
                                   &cuda::SortEntry::column));
    EXPECT_TRUE(std::ranges::equal(std::span(sorted.ids + row * columns, columns), own, {}, {},
                                   &cuda::SortEntry::id));
  }
}

INSTANTIATE_TEST_SUITE_P(Cuda, CudaSort,
                         testing::Combine(testing::Values(0, 33, 2500),
                                          testing::Values(0, 7, 8, 64), testing::Values(1, 3)));

}  // namespace
}  // namespace attention_grid::test
