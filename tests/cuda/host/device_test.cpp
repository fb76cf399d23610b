// The guard and the limits of device.cu, on the host's driver.
#include <gtest/gtest.h>

#include <cstdlib>

#include "cuda_runtime.h"
#include "emulated_device.h"
#include "unreadable.h"

namespace attention_grid::test {
namespace {

namespace host = cuda::host;

class CudaDevice : public testing::Test {
 protected:
  static constexpr const char* kLimit = "ATTENTIONGRID_CUDA_MULTIPROCESSORS";

  void SetUp() override { host::destroy_contexts(); }

  void TearDown() override {
    host::capture = nullptr;
    unsetenv(kLimit);
  }

  static void run_every_op_on(int device) {
    host::capture = [](const host::Work& /*work*/) {};
    Unreadable memory(device);
    for (const Op& op : every_op()) op.call(memory, 2, {.allocator = &memory});
  }

  static int multiprocessors_under(const char* limit) {
    setenv(kLimit, limit, 1);
    return cuda::limits_of({DeviceKind::cuda, 0}).multiprocessors;
  }
};

TEST_F(CudaDevice, AThreadWithoutAContextCreatesNoneOnTheFirstGpu) {
  run_every_op_on(1);
  EXPECT_TRUE(host::has_context(1));
  EXPECT_FALSE(host::has_context(0));
  EXPECT_EQ(host::current_device(), -1);
}

TEST_F(CudaDevice, TheCallersDeviceIsCurrentAgain) {
  cudaSetDevice(2);
  run_every_op_on(1);
  EXPECT_EQ(host::current_device(), 2);
}

TEST_F(CudaDevice, TheEnvironmentCanOnlyLowerTheCountOfMultiprocessors) {
  EXPECT_EQ(multiprocessors_under("3"), 3);
  EXPECT_EQ(multiprocessors_under("1000"), host::emulated_limits.multiprocessors);
  for (const char* bad : {"", "0", "-2", "2x", "99999999999"}) {
    EXPECT_THROW(multiprocessors_under(bad), std::invalid_argument) << bad;
  }
}

TEST_F(CudaDevice, AnUnknownFamilyOfKernelsIsRefused) {
  const auto run_on_a_typo = [] {
    setenv("ATTENTIONGRID_CUDA", "Hopper", 1);
    try {
      run_every_op_on(0);
    } catch (const std::invalid_argument& error) {
      host::fault(error.what());
    }
  };
  EXPECT_DEATH(run_on_a_typo(), "must be portable or hopper, got 'Hopper'");
}

}  // namespace
}  // namespace attention_grid::test
