// Threads and memory on the CPU.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <thread>

#include "attention_grid/loss.h"
#include "core/thread_pool.h"
#include "support/compare.h"

namespace attention_grid::test {
namespace {

/// Runs the workers on threads of their own, or one after another from the last to the first.
class TestExecutor final : public Executor {
 public:
  TestExecutor(int concurrency, bool threaded) : concurrency_(concurrency), threaded_(threaded) {}

  int concurrency() const override { return concurrency_; }

  void run(int workers, Task task, void* state) override {
    most_workers = std::max(most_workers, workers);
    std::vector<std::thread> threads;
    for (int worker = workers - 1; worker >= 0; --worker) {
      if (threaded_) {
        threads.emplace_back(task, state, worker);
      } else {
        task(state, worker);
      }
    }
    for (std::thread& thread : threads) thread.join();
  }

  int most_workers = 0;

 private:
  int concurrency_;
  bool threaded_;
};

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

std::vector<std::vector<double>> all_results(const Instance& instance,
                                             const Context& context = {}) {
  const Results r = instance.train(context);
  std::vector<std::vector<double>> values = {instance.infer(context).out.values()};
  for (const Tensor& tensor : {r.out, r.lse, r.q, r.k, r.v, r.bias, r.relative_bias, r.sinks}) {
    values.push_back(tensor.values());
  }
  return values;
}

TEST(Threads, NeverChangeABit) {
  const Case cases[] = {
      {.batch = 1, .heads = 1, .kv_heads = 1, .queries = 700, .keys = 700, .options = "causal"},
      {.heads = 4, .queries = 200, .keys = 200, .options = "bias relative_bias sinks dropout"},
      {.dtype = DType::bf16, .kv_heads = 1, .queries = 300, .keys = 300, .pattern = "buckets"},
      {.queries = 260, .keys = 260, .options = "mask", .pattern = "branches"},
      {.batch = 1, .heads = 4, .kv_heads = 1, .queries = 1, .keys = 9000},
  };
  for (const Case& c : cases) {
    const Instance instance(c);
    for_each_kernel_set([&] {
      TestExecutor alone(1, false);
      const auto expected = all_results(instance, {.executor = &alone});
      for (TestExecutor executor : {TestExecutor(3, true), TestExecutor(16, false)}) {
        EXPECT_TRUE(all_results(instance, {.executor = &executor}) == expected) << c;
        EXPECT_GT(executor.most_workers, 1) << c;
      }
    });
  }
}

TEST(Threads, NeverChangeABitOfTheLoss) {
  Random random(1);
  const Tensor logits =
      Tensor(DType::f32, {40, 3001}).fill([&](const Index&) { return random.normal(); });
  const Tensor targets =
      Tensor(DType::i64, {40}).fill([&](const Index&) { return random.between(0, 3000); });
  const auto results = [&](TestExecutor executor) {
    const Tensor losses(DType::f32, targets.shape());
    const Tensor gradient(DType::f32, logits.shape());
    cross_entropy({logits, targets, {}}, {losses, gradient, {}}, {.executor = &executor});
    EXPECT_EQ(executor.most_workers > 1, executor.concurrency() > 1);
    return std::pair(losses.values(), gradient.values());
  };
  EXPECT_TRUE(results({1, false}) == results({3, true}));
}

TEST(Threads, AreLeftAloneByATinyCall) {
  TestExecutor executor(8, true);
  Instance({.batch = 1, .queries = 16, .keys = 16}).infer({.executor = &executor});
  EXPECT_EQ(executor.most_workers, 0);
}

TEST(ThreadPool, RunsEachWorkerOnceEvenFromItsOwnTasks) {
  std::atomic<int> runs[5][7] = {};
  using Row = std::atomic<int>[7];
  default_executor().run(
      5,
      [](void* rows, int outer) {
        default_executor().run(
            7, [](void* row, int inner) { ++static_cast<std::atomic<int>*>(row)[inner]; },
            static_cast<Row*>(rows)[outer]);
      },
      runs);
  for (const Row& row : runs) {
    for (const auto& count : row) EXPECT_EQ(count, 1);
  }
}

TEST(ThreadPool, ServesSeveralCallersAtOnce) {
  const Instance instance({.queries = 130, .keys = 130, .pattern = "documents"});
  const auto expected = all_results(instance);
  std::vector<std::thread> callers(3);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int call = 0; call < 5; ++call) EXPECT_TRUE(all_results(instance) == expected);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(ThreadPool, WorksInAForkedChild) {
  const Instance instance({.queries = 130, .keys = 130});
  const auto expected = all_results(instance);
  const Executor* parents = &default_executor();
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(&default_executor() != parents && all_results(instance) == expected ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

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
