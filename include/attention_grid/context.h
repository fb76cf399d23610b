// The resources that a caller lends to an op: threads, a stream, scratch memory and kept plans.
#pragma once

#include <cstddef>

#include "attention_grid/view.h"

namespace attention_grid {

/// Runs CPU work on the caller's threads.
class Executor {
 public:
  using Task = void (*)(void* state, int worker);

  virtual ~Executor() = default;

  /// The number of tasks that can run at once.
  virtual int concurrency() const = 0;

  /// Calls `task(state, worker)` once for each worker in [0, workers) and returns when all have
  /// finished. The calls may run in any order, and one after another. Tasks do not throw.
  virtual void run(int workers, Task task, void* state) = 0;
};

/// Supplies an op's scratch memory, aligned to 64 bytes on the CPU and 256 on CUDA. An op calls it
/// from the calling thread only, and releases every block before it returns. On CUDA the op's
/// kernels may then still be queued, so a block may be reused only in the order of the stream.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Throws when the memory cannot be had.
  virtual void* allocate(std::size_t bytes, Device device) = 0;
  virtual void release(void* block, Device device) noexcept = 0;
};

class PlanCache;

struct Context {
  Executor* executor = nullptr;    ///< Null: the library's own thread pool.
  Allocator* allocator = nullptr;  ///< Null: the heap, or the CUDA stream's memory pool.
  void* stream = nullptr;          ///< A cudaStream_t.
  bool deterministic = false;      ///< Makes CUDA gradients repeat bit for bit, as all else does.
  PlanCache* plans = nullptr;      ///< Null: each call plans its pattern.
};

}  // namespace attention_grid
