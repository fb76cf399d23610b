#include "core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace attention_grid {
namespace {

int usable_processors() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

// Waking a sleeping thread takes tens of microseconds, and an op's steps follow each other faster.
template <class Condition>
void spin_briefly_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

// A caller runs every worker of its job that no helper has claimed, so it never waits for a helper
// that is asleep or busy elsewhere.
class ThreadPool final : public Executor {
 public:
  int concurrency() const override { return concurrency_; }

  void run(int workers, Task task, void* state) override {
    if (workers <= 0) return;
    Job job{task, state, workers};
    std::unique_lock lock(mutex_);
    for (; helpers_ < std::min(workers, concurrency_) - 1; ++helpers_) {
      std::thread([this] { help(); }).detach();
    }
    open_jobs_.push_back(&job);
    has_work_ = true;
    posted_.notify_all();
    while (job.claimed < workers) run_one_worker(job, lock);

    const auto done = [&] { return job.finished == workers; };
    lock.unlock();
    spin_briefly_until(done);
    lock.lock();
    finished_.wait(lock, done);
  }

 private:
  struct Job {
    Task task;
    void* state;
    int workers;
    int claimed = 0;
    std::atomic<int> finished = 0;
  };

  void run_one_worker(Job& job, std::unique_lock<std::mutex>& lock) {
    const int worker = job.claimed++;
    if (job.claimed == job.workers) {
      std::erase(open_jobs_, &job);
      has_work_ = !open_jobs_.empty();
    }
    lock.unlock();
    job.task(job.state, worker);
    lock.lock();
    if (++job.finished == job.workers) finished_.notify_all();
  }

  [[noreturn]] void help() {
    const auto has_work = [this] { return has_work_.load(); };
    while (true) {
      spin_briefly_until(has_work);
      std::unique_lock lock(mutex_);
      posted_.wait(lock, has_work);
      run_one_worker(*open_jobs_.front(), lock);
    }
  }

  const int concurrency_ = usable_processors();
  int helpers_ = 0;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<Job*> open_jobs_;
  std::atomic<bool> has_work_ = false;
};

// Never destroyed: ops may still run during exit, and in a forked child the parent's pool has no
// threads and perhaps a locked mutex.
std::atomic<ThreadPool*> current_pool = nullptr;
[[maybe_unused]] const int kForgetsPoolOnFork =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

}  // namespace

Executor& default_executor() {
  ThreadPool* pool = current_pool;
  if (pool != nullptr) return *pool;
  auto fresh = std::make_unique<ThreadPool>();
  return current_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

}  // namespace attention_grid
