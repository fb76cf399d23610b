#include "xla/resources.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

namespace attention_grid::python::xla {
namespace {

constexpr std::size_t kDeviceAlignment = 256;
constexpr std::size_t kXlaAlignment = 16;  // XLA refuses a request for more.

// A thread of the pool may get to a job after its caller has returned, and then finds no work.
class Job {
 public:
  Job(int workers, Executor::Task task, void* state)
      : workers_(workers), task_(task), state_(state) {}

  void work() {
    for (int worker = claimed_++; worker < workers_; worker = claimed_++) {
      task_(state_, worker);
      if (++finished_ == workers_) {
        const std::lock_guard lock(mutex_);
        done_.notify_one();
      }
    }
  }

  // The last tasks are usually about to end, and a thread that sleeps takes longer to wake.
  void wait() {
    const auto is_done = [this] { return finished_ >= workers_; };
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!is_done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    done_.wait(lock, is_done);
  }

 private:
  const int workers_;
  const Executor::Task task_;
  void* const state_;
  std::atomic<int> claimed_ = 0;
  std::atomic<int> finished_ = 0;
  std::mutex mutex_;
  std::condition_variable done_;
};

}  // namespace

void PoolExecutor::run(int workers, Task task, void* state) {
  const auto job = std::make_shared<Job>(workers, task, state);
  try {
    for (int helper = 1; helper < workers; ++helper) pool_.Schedule([job] { job->work(); });
  } catch (const std::bad_alloc&) {  // Helpers may be using `state`, so the job must be finished.
  }
  job->work();
  job->wait();
}

void* DeviceScratch::allocate(std::size_t bytes, Device /*device*/) {
  Block* best = nullptr;
  for (Block& block : blocks_) {
    const bool fits = block.is_free && block.bytes >= bytes;
    if (fits && (best == nullptr || block.bytes < best->bytes)) best = &block;
  }
  if (best == nullptr) {
    std::size_t room = bytes + kDeviceAlignment;
    std::optional<void*> data = source_.Allocate(room, kXlaAlignment);
    if (!data) throw std::bad_alloc();
    best =
        &blocks_.emplace_back(Block{std::align(kDeviceAlignment, bytes, *data, room), bytes, true});
  }
  best->is_free = false;
  return best->data;
}

void DeviceScratch::release(void* block, Device /*device*/) noexcept {
  const auto holds = [&](const Block& candidate) { return candidate.data == block; };
  std::find_if(blocks_.begin(), blocks_.end(), holds)->is_free = true;
}

}  // namespace attention_grid::python::xla
