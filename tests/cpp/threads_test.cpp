// Threads on the CPU. `make test-threads` runs these under ThreadSanitizer.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "attention_grid/loss.h"
#include "core/thread_pool.h"
#include "support/compare.h"
#include "support/op_table.h"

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
      // Enough workers take the strands of a run apart.
      {.dtype = DType::bf16,
       .batch = 3,
       .heads = 1,
       .kv_heads = 1,
       .queries = 300,
       .keys = 450,
       .options = "dropout lse_gradient"},
      {.batch = 1, .kv_heads = 1, .queries = 200, .keys = 400, .options = "bias"},
      {.batch = 1, .kv_heads = 1, .queries = 400, .keys = 600, .pattern = "window global |"},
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

TEST(Threads, NeverChangeABitOfAnyOp) {
  for (const TableOp& op : op_table()) {
    const auto results = [&](TestExecutor executor) {
      Arguments arguments(0, {.b = 1, .h = 2, .g = 1, .n = 300, .m = 400, .d = 64, .e = 16},
                          DType::f32, false);
      op.bind(arguments)({.executor = &executor});
      std::vector<std::vector<double>> values = arguments.values(true);
      for (auto& tensor : values)
        std::ranges::replace_if(
            tensor, [](double x) { return std::isnan(x); }, 0.5);
      return values;
    };
    EXPECT_TRUE(results({1, false}) == results({3, true})) << op;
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

}  // namespace
}  // namespace attention_grid::test
