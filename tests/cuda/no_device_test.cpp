// What the library itself, with or without CUDA, says to tensors on a GPU that is not there.
#include <gtest/gtest.h>

#include <stdexcept>

#include "attention_grid/machine.h"
#include "unreadable.h"

namespace attention_grid::test {
namespace {

TEST(NoDevice, EveryOpSaysWhy) {
  const char* reason =
      built_with_cuda() ? "CUDA could not" : "built without CUDA. Put nvcc on PATH";
  for (const Op& op : every_op()) {
    Unreadable memory(99);
    try {
      op.call(memory, 2, {.allocator = &memory});
      ADD_FAILURE() << op.name << " ran";
    } catch (const std::runtime_error& error) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, reason, error.what()) << op.name;
    }
    EXPECT_EQ(memory.blocks_held(), 0) << op.name;
  }
}

}  // namespace
}  // namespace attention_grid::test
