// Scratch memory on the CPU for the ops that one thread calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/call.h"

namespace attention_grid::python {

/// Hands out pieces of one block that it keeps, and turns to the heap when that is full. Freeing a
/// large block makes malloc merge its lists of small ones, which slows every allocation of PyTorch
/// that follows, and shows in a call of a few microseconds. The scratch of many workers would even
/// go back to the system, and all of them would wait for one thread to unmap it.
///
/// Like a Call, it releases the latest piece first.
class HostScratch final : public Allocator {
 public:
  HostScratch() = default;
  ~HostScratch() override { heap_.release(kept_, {}, nullptr); }
  HostScratch(const HostScratch&) = delete;
  HostScratch& operator=(const HostScratch&) = delete;

  /// Sizes the block for so many workers. Only the pages that ops use take up memory.
  void fit(int workers) {
    const std::size_t size = kBytesPerWorker * workers;
    if (size == size_ || used_ != 0) return;
    heap_.release(std::exchange(kept_, heap_.allocate(size, {}, nullptr)), {}, nullptr);
    size_ = size;
  }

  void* allocate(std::size_t bytes, Device device) override {
    if (bytes > size_ - used_) return heap_.allocate(bytes, device, nullptr);
    void* piece = static_cast<char*>(kept_) + used_;
    used_ += round_up(bytes, kAlignment);
    return piece;
  }

  void release(void* block, Device device) noexcept override {
    const auto address = [](void* x) { return reinterpret_cast<std::uintptr_t>(x); };
    const std::size_t offset = address(block) - address(kept_);
    if (offset >= size_) return heap_.release(block, device, nullptr);
    used_ = offset;
  }

 private:
  static constexpr std::size_t kBytesPerWorker = 4 << 20;
  static constexpr std::size_t kAlignment = 64;

  Call::Heap heap_ = Call::host_heap();
  void* kept_ = nullptr;
  std::size_t size_ = 0;
  std::size_t used_ = 0;
};

}  // namespace attention_grid::python
