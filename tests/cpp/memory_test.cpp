// Memory on the CPU.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>

#include "support/compare.h"
#include "support/op_table.h"

namespace attention_grid::test {
namespace {

/// Keeps count of the memory in use, and fails from a given request on.
class CountingAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Device /*device*/) override {
    if (requests_left-- <= 0) throw std::bad_alloc();
    peak = std::max(peak, in_use += bytes);
    return sizes_.emplace(allocate_memory(bytes), bytes).first->first;
  }

  void release(void* block, Device /*device*/) noexcept override {
    in_use -= sizes_.extract(block).mapped();
    free_memory(block);
  }

  int requests_left = INT32_MAX;
  std::size_t in_use = 0;
  std::size_t peak = 0;

 private:
  std::map<void*, std::size_t> sizes_;
};

TEST(Memory, IsAllReturnedWhenAnAllocationFails) {
  const Instance instance({.options = "mask kv_lengths", .pattern = "branches documents &"});
  for (int requests = 0;; ++requests) {
    CountingAllocator allocator;
    allocator.requests_left = requests;
    try {
      instance.train({.allocator = &allocator});
      EXPECT_GT(requests, 10);
      return;
    } catch (const std::bad_alloc&) {
      ASSERT_EQ(allocator.in_use, 0);
    }
  }
}

TEST(Memory, IsAllReturnedByAnyOpWhenAnAllocationFails) {
  for (const TableOp& op : op_table()) {
    Arguments arguments(0, {}, DType::f32, false);
    const BoundCall call = op.bind(arguments);
    CountingAllocator allocator;
    for (int requests = 0; requests == 0 || allocator.requests_left < 0; ++requests) {
      allocator.requests_left = requests;
      try {
        call({.allocator = &allocator});
      } catch (const std::bad_alloc&) {
        ASSERT_LT(allocator.requests_left, 0) << op;
      }
      ASSERT_EQ(allocator.in_use, 0) << op;
    }
  }
}

TEST(Memory, GrowsLinearlyForStructuredPatterns) {
  const auto peak = [](int length) {
    Instance instance({.batch = 1,
                       .heads = 1,
                       .kv_heads = 1,
                       .queries = length,
                       .keys = length,
                       .width = 4,
                       .value_width = 4});
    const auto tokens = [&](DType dtype, const std::function<double(int64_t)>& value) {
      return Tensor(dtype, {length}).fill([&](const Index& i) { return value(i[3]); });
    };
    const Tensor ids = tokens(DType::i64, [](int64_t j) { return j / 100 % 50; });
    const Tensor is_global = tokens(DType::boolean, [](int64_t j) { return j % 1000 == 7; });
    const Tensor is_real = tokens(DType::boolean, [](int64_t j) { return j % 10 != 0; });
    instance.visibility.pattern = (patterns::window(8, 8) | patterns::global_tokens(is_global)) &
                                  patterns::documents(ids) & patterns::padding(is_real);
    CountingAllocator allocator;
    instance.train({.allocator = &allocator});
    return allocator.peak;
  };
  EXPECT_LE(peak(64'000), 9 * peak(8'000));
}

// Only the pages that hold elements are ever touched.
TEST(Memory, MayLieFurtherApartThanThirtyTwoBitsReach) {
  constexpr int64_t kStride = int64_t{1} << 30;
  constexpr std::size_t kBytes = 4 * kStride * sizeof(float);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const Instance instance({.batch = 4,
                           .heads = 1,
                           .kv_heads = 1,
                           .queries = 4,
                           .keys = 4,
                           .width = 8,
                           .value_width = 8});
  const Results expected = instance.train();

  for (const int axis : {0, 2}) {
    auto* next = static_cast<float*>(memory);
    const auto element = [](const View& view, int64_t i) -> float& {
      return static_cast<float*>(
          view.data)[i / 32 * view.strides[0] + i / 8 % 4 * view.strides[2] + i % 8];
    };
    const auto spread = [&](const Tensor& tensor) {
      View view = tensor;
      view.data = next += 128;
      view.strides[axis] = kStride;
      for (int i = 0; i < 128; ++i) element(view, i) = element(tensor, i);
      return view;
    };
    const auto values = [&](const View& view) {
      std::vector<double> result(128);
      for (int i = 0; i < 128; ++i) result[i] = element(view, i);
      return result;
    };
    const Tensor unwritten(DType::f32, instance.q.shape());
    AttentionInputs inputs;
    inputs.q = spread(instance.q);
    inputs.k = spread(instance.k);
    inputs.v = spread(instance.v);
    const AttentionOutputs outputs{spread(unwritten), {}, expected.stats};
    AttentionGradients gradients;
    gradients.out = spread(instance.out_gradient);
    for (View* result : {&gradients.q, &gradients.k, &gradients.v}) *result = spread(unwritten);
    attention(inputs, {outputs.out, {}, {}});
    attention_backward(inputs, outputs, gradients);
    EXPECT_TRUE(holds(expected.out, values(outputs.out)));
    EXPECT_TRUE(holds(expected.q, values(gradients.q)));
    EXPECT_TRUE(holds(expected.k, values(gradients.k)));
    EXPECT_TRUE(holds(expected.v, values(gradients.v)));
  }
  munmap(memory, kBytes);
}

}  // namespace
}  // namespace attention_grid::test
