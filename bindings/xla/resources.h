// XLA's threads and device memory, as an op borrows them.
#pragma once

#include <vector>

#include "attention_grid/context.h"
#include "xla/ffi/api/ffi.h"

namespace attention_grid::python::xla {

namespace ffi = ::xla::ffi;

/// The calling thread, which may itself belong to the pool, runs every worker that no other thread
/// has claimed. So it never waits for a task in the pool's queue, and calls may nest.
class PoolExecutor final : public Executor {
 public:
  PoolExecutor(ffi::ThreadPool& pool, int concurrency) : pool_(pool), concurrency_(concurrency) {}

  int concurrency() const override { return concurrency_; }
  void run(int workers, Task task, void* state) override;

 private:
  ffi::ThreadPool& pool_;
  int concurrency_;
};

/// XLA frees scratch memory only when the handler returns, so released blocks are handed out again.
/// That is safe because all of the handler's work is on one stream.
class DeviceScratch final : public Allocator {
 public:
  explicit DeviceScratch(ffi::ScratchAllocator& source) : source_(source) {}

  void* allocate(std::size_t bytes, Device device) override;
  void release(void* block, Device device) noexcept override;

 private:
  struct Block {
    void* data;
    std::size_t bytes;
    bool is_free;
  };

  ffi::ScratchAllocator& source_;
  std::vector<Block> blocks_;
};

}  // namespace attention_grid::python::xla
