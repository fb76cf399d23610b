// Ops whose work is recorded and not run, as in the capture of a CUDA graph. Any read of a tensor
// or of scratch memory by the host would fault.
#include <gtest/gtest.h>

#include <stdexcept>

#include "attention_grid/rotary.h"
#include "emulated_device.h"
#include "unreadable.h"

namespace attention_grid::test {
namespace {

using cuda::host::Work;

constexpr int kDevice = 3;

class CudaCapture : public testing::Test {
 protected:
  void TearDown() override { cuda::host::capture = nullptr; }

  Unreadable memory_{kDevice};
  int stream_ = 0;
  Context context_{.allocator = &memory_, .stream = &stream_};
};

// The second batch is past the limit of a grid's other axes, and its tensors past 2^31 elements.
TEST_F(CudaCapture, EveryOpOnlyQueuesKernelsOnTheCallersStreamAndDevice) {
  for (const std::int64_t batch : {2, 3'000'000}) {
    for (const Op& op : every_op()) {
      int kernels = 0;
      cuda::host::capture = [&](const Work& work) {
        EXPECT_NE(work.kind, Work::Kind::allocation) << op.name;
        EXPECT_EQ(work.stream, &stream_) << op.name;
        EXPECT_EQ(work.current_device, kDevice) << op.name;
        kernels += work.kind == Work::Kind::kernel ? 1 : 0;
      };
      op.call(memory_, batch, context_);
      EXPECT_GT(kernels, 0) << op.name;
      EXPECT_EQ(memory_.blocks_held(), 0) << op.name;
    }
  }
}

TEST_F(CudaCapture, AnyFailedLaunchReachesTheCallerAndLeaksNothing) {
  struct Refused {};
  for (const Op& op : every_op()) {
    int launches = 0;
    cuda::host::capture = [&](const Work& /*work*/) { ++launches; };
    op.call(memory_, 2, context_);
    for (int failing = 0; failing < launches; ++failing) {
      cuda::host::capture = [left = failing](const Work& /*work*/) mutable {
        if (left-- == 0) throw Refused();
      };
      Unreadable memory(kDevice);
      EXPECT_THROW(op.call(memory, 2, {.allocator = &memory}), Refused) << op.name;
      EXPECT_EQ(memory.blocks_held(), 0) << op.name;
    }
  }
}

TEST_F(CudaCapture, MoreBlocksThanAGridHoldsAreRefused) {
  cuda::host::capture = [](const Work& /*work*/) {};
  const View x = memory_.halves({1 << 20, 1, 1 << 15, 64});
  try {
    rotary_embedding({}, x, memory_.like(x), context_);
    ADD_FAILURE();
  } catch (const std::invalid_argument& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "fit in a grid", error.what());
  }
}

}  // namespace
}  // namespace attention_grid::test
