// No op keeps memory after it has returned or thrown.
//
// The library allocates through operator new alone, which this file replaces with one that counts.
// The statistics of malloc would not do, since they count the freed blocks that it keeps at hand.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <new>

#include "support/op_table.h"

namespace {

std::atomic<std::size_t> live_bytes = 0;

/// Lies just before each block.
struct alignas(std::max_align_t) Header {
  void* start;
  std::size_t bytes;
};

}  // namespace

// The forms for arrays, and those that do not throw, call these.
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  const auto offset = std::max(static_cast<std::size_t>(alignment), sizeof(Header));
  void* start = nullptr;
  if (bytes > PTRDIFF_MAX || posix_memalign(&start, offset, offset + bytes) != 0) {
    throw std::bad_alloc();
  }
  void* block = static_cast<char*>(start) + offset;
  static_cast<Header*>(block)[-1] = {start, offset + bytes};
  live_bytes += offset + bytes;
  return block;
}

void* operator new(std::size_t bytes) { return operator new (bytes, std::align_val_t{1}); }

void operator delete(void* block) noexcept {
  if (block == nullptr) return;
  const Header header = static_cast<Header*>(block)[-1];
  live_bytes -= header.bytes;
  std::free(header.start);
}

void operator delete(void* block, std::size_t /*bytes*/) noexcept { operator delete(block); }

void operator delete(void* block, std::align_val_t /*alignment*/) noexcept {
  operator delete(block);
}

namespace attention_grid::test {
namespace {

TEST(Memory, DoesNotLeakInTenThousandCalls) {
  const std::size_t at_start = live_bytes;
  std::deque<Arguments> arguments;
  std::vector<BoundCall> calls;
  for (const TableOp& op : op_table()) {
    calls.push_back(op.bind(arguments.emplace_back(0, AxisSizes{}, DType::f32, false)));
    const Spoil last = {arguments.back().count() - 1, Arguments::kWays - 1};
    calls.push_back(
        op.bind(arguments.emplace_back(0, AxisSizes{}, DType::f32, false, std::vector{last})));
  }
  const auto errors_in = [&](std::size_t rounds) {
    std::size_t errors = 0;
    for (std::size_t index = 0; index < rounds * calls.size(); ++index) {
      try {
        calls[index % calls.size()]({});
      } catch (const std::invalid_argument&) {
        ++errors;
      }
    }
    return errors;
  };
  errors_in(1);  // Starts the thread pool.
  const std::size_t before = live_bytes;
  ASSERT_GT(before, at_start) << "operator new is not the one that counts";
  const std::size_t rounds = 10'000 / calls.size() + 1;
  EXPECT_EQ(errors_in(rounds), rounds * calls.size() / 2);
  EXPECT_EQ(live_bytes, before);
}

}  // namespace
}  // namespace attention_grid::test
