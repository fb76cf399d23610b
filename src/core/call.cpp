#include "core/call.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <stdexcept>

#include "core/huge_pages.h"
#include "core/task_log.h"
#include "core/thread_pool.h"

namespace attention_grid {
namespace {

// Below this many multiply-adds, handing work to another thread takes longer than doing it.
constexpr double kLeastCostPerWorker = 100'000;

constexpr std::align_val_t kCacheLine{64};

void* allocate_on_host(std::size_t bytes, Device /*device*/, void* /*stream*/) {
  void* block = ::operator new(bytes, kCacheLine);
  prefer_huge_pages(block, bytes);
  return block;
}

void release_on_host(void* block, Device /*device*/, void* /*stream*/) noexcept {
  ::operator delete(block, kCacheLine);
}

Executor& executor_of(const Context& context) {
  return context.executor != nullptr ? *context.executor : default_executor();
}

}  // namespace

Call::Heap Call::host_heap() { return {allocate_on_host, release_on_host}; }

Call::Call(const Context& context, Device device, Heap heap, Isa isa)
    : context_(context), device_(device), heap_(heap), isa_(isa) {
  if (device.kind > DeviceKind::cuda) throw std::logic_error("an op must return on shapes alone");
  if (device.index < 0) throw std::invalid_argument("the index of a device must not be negative");
  if (TaskLog::current != nullptr) TaskLog::current->seconds -= TaskLog::now();
}

Call::~Call() {
  release_to(0);
  if (TaskLog::current != nullptr) TaskLog::current->seconds += TaskLog::now();
}

void* Call::allocate_bytes(std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 1);
  bytes_held_ += bytes;
  // Room for the record comes first, so that a block is never held without one.
  if (blocks_.size() == blocks_.capacity()) blocks_.reserve(2 * blocks_.size() + 16);
  if (context_.allocator != nullptr) {
    return blocks_.emplace_back(context_.allocator->allocate(bytes, device_));
  }
  return blocks_.emplace_back(heap_.allocate(bytes, device_, context_.stream));
}

void Call::release_to(std::size_t blocks) {
  for (; blocks_.size() > blocks; blocks_.pop_back()) {
    if (context_.allocator != nullptr) {
      context_.allocator->release(blocks_.back(), device_);
    } else {
      heap_.release(blocks_.back(), device_, context_.stream);
    }
  }
}

Call::Scope::Scope(Call& call)
    : call_(call), blocks_(call.blocks_.size()), bytes_held_(call.bytes_held_) {}

Call::Scope::~Scope() {
  call_.release_to(blocks_);
  call_.bytes_held_ = bytes_held_;
}

int Call::workers_for(int64_t tasks, double cost) const {
  const double useful = std::min(static_cast<double>(tasks), cost / kLeastCostPerWorker);
  if (useful < 2) return 1;
  const TaskLog* log = TaskLog::current;
  const int available = log != nullptr ? log->workers : executor_of(context_).concurrency();
  return static_cast<int>(std::clamp<double>(available, 1, useful));
}

void Call::run(int workers, int64_t tasks, const void* state,
               void (*body)(const void* state, int worker, int64_t task)) const {
  if (TaskLog::current != nullptr) {
    std::vector<double> times(tasks);
    double before = TaskLog::now();
    for (int64_t task = 0; task < tasks; ++task) {
      body(state, 0, task);
      const double after = TaskLog::now();
      times[task] = after - std::exchange(before, after);
    }
    TaskLog::current->loops.emplace_back(workers, std::move(times));
    return;
  }
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(state, 0, task);
    return;
  }
  std::atomic<int64_t> next = 0;
  auto draw = [&](int worker) {
    for (int64_t task = next++; task < tasks; task = next++) body(state, worker, task);
  };
  executor_of(context_).run(
      workers, [](void* drawer, int worker) { (*static_cast<decltype(draw)*>(drawer))(worker); },
      &draw);
}

}  // namespace attention_grid
