// The host layer itself: that it stops small kernels with the mistakes that it is meant to show.
#include <gtest/gtest.h>

#include <memory>

#include "backend/cuda/sm90/tile.h"

namespace attention_grid::cuda::sm90 {
namespace {

struct Shared {
  SharedTile<64, 64> tile;
  ptx::Barrier barrier;
  float sums[4];
};

enum class Fence : uint8_t { none, before_the_barrier, after_the_barrier };
using Act = std::function<void(Shared&)>;

/// One warp does `first`, and another does `second` once a barrier has told it so.
void hand_over(const Act& first, Fence fence, const Act& second) {
  const auto shared = std::make_unique<Shared>();
  host::run_block(0, 64, std::as_writable_bytes(std::span(shared.get(), 1)), [&] {
    if (threadIdx.x == 0) shared->barrier.init(32);
    ptx::fence_async_shared();
    __syncthreads();
    if (threadIdx.x < 32) {
      first(*shared);
      if (fence == Fence::before_the_barrier) ptx::fence_async_shared();
      shared->barrier.arrive();
    } else {
      shared->barrier.wait(0);
      if (fence == Fence::after_the_barrier) ptx::fence_async_shared();
      second(*shared);
    }
  });
}

void gather(Shared& shared) {
  ptx::copy_async(shared.tile.chunk_address(ptx::lane(), 0), nullptr, false);
  shared.barrier.expect_copies();
}

void read_rows(Shared& shared) {
  uint32_t rows[16];
  shared.tile.read(0, rows);
}

void write_rows(Shared& shared) { shared.tile.write(0, {}); }

void load_by_tma(Shared& shared) {
  if (ptx::lane() != 0) return;
  ptx::load_box(shared.tile.address(0, 0), {nullptr, {}, {}, 8}, 0, 0, 0, 0, shared.barrier);
  ptx::awaited_copies.clear();
}

void add_by_tma(Shared& shared) {
  float sums[4] = {};
  ptx::add_bulk(&sums, shared.sums);
  ptx::wait_bulk();
}

/// Calls `meanwhile(result, left operand)` while a product runs.
template <class Body>
void multiply_and(Shared& shared, const Body& meanwhile) {
  float result[32] = {};
  uint32_t left[4] = {};
  multiply<DType::bf16, 16, Result::add>(result, left, shared.tile.rows_from(0));
  meanwhile(result[0], left[0]);
  finish<0>(result);
  EXPECT_EQ(left[0], 0U);
  EXPECT_EQ(result[0], 0);
}

void multiply_tile(Shared& shared) {
  multiply_and(shared, [](float /*result*/, uint32_t /*left*/) {});
}

TEST(CudaHazardsDeathTest, GenericAccessesNeedAFenceBeforeAsynchronousOnes) {
  const std::pair<Act, Act> hazards[] = {
      {read_rows, load_by_tma}, {write_rows, load_by_tma}, {write_rows, multiply_tile}};
  for (const auto& hazard : hazards) {
    EXPECT_DEATH(hand_over(hazard.first, Fence::none, hazard.second), "no proxy fence");
    hand_over(hazard.first, Fence::before_the_barrier, hazard.second);
    hand_over(hazard.first, Fence::after_the_barrier, hazard.second);
  }
  hand_over(read_rows, Fence::none, multiply_tile);
}

TEST(CudaHazardsDeathTest, AFenceDoesNotCoverACopyThatIsStillUnderWay) {
  EXPECT_DEATH(hand_over(gather, Fence::before_the_barrier, multiply_tile), "no proxy fence");
  hand_over(gather, Fence::after_the_barrier, multiply_tile);
}

TEST(CudaHazardsDeathTest, ABulkSumNeedsAFenceAfterPlainStores) {
  const Act store = [](Shared& shared) { shared.sums[0] = 1; };
  EXPECT_DEATH(hand_over(store, Fence::none, add_by_tma), "no proxy fence");
  hand_over(store, Fence::after_the_barrier, add_by_tma);
}

TEST(CudaHazardsDeathTest, ARunningProductKeepsItsRegisters) {
  const auto during_a_product = [](auto meanwhile) {
    hand_over(read_rows, Fence::none, [&](Shared& shared) { multiply_and(shared, meanwhile); });
  };
  during_a_product([](float result, uint32_t left) {
    EXPECT_TRUE(std::isnan(result));
    EXPECT_TRUE(std::isnan(ptx::widen<DType::bf16>(static_cast<uint16_t>(left))));
  });
  EXPECT_DEATH(during_a_product([](float& result, uint32_t) { result = 1; }), "was written");
  EXPECT_DEATH(during_a_product([](float, uint32_t& left) { left = 1; }), "was written");
}

}  // namespace
}  // namespace attention_grid::cuda::sm90
