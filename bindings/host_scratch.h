// Scratch memory on the CPU for the ops that one thread calls.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.h"

namespace attention_grid::python {

/// Hands out pieces of one block that it keeps, and turns to the heap when that is full. Freeing a
/// large block makes malloc merge its lists of small ones, which slows every allocation of PyTorch
/// that follows, and shows in a call of a few microseconds.
class HostScratch final : public Allocator {
 public:
  HostScratch() = default;
  ~HostScratch() override { heap_.release(kept_, {}, nullptr); }
  HostScratch(const HostScratch&) = delete;
  HostScratch& operator=(const HostScratch&) = delete;

  void* allocate(std::size_t bytes, Device device) override {
    if (bytes > kBytes - used_) return heap_.allocate(bytes, device, nullptr);
    void* piece = static_cast<char*>(kept_) + used_;
    used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    ++pieces_;
    return piece;
  }

  void release(void* block, Device device) noexcept override {
    const auto address = [](void* x) { return reinterpret_cast<std::uintptr_t>(x); };
    if (address(block) - address(kept_) >= kBytes) return heap_.release(block, device, nullptr);
    if (--pieces_ == 0) used_ = 0;
  }

 private:
  static constexpr std::size_t kBytes = 1 << 20;
  static constexpr std::size_t kAlignment = 64;

  Call::Heap heap_ = Call::host_heap();
  void* kept_ = heap_.allocate(kBytes, {}, nullptr);
  std::size_t used_ = 0;
  int pieces_ = 0;
};

}  // namespace attention_grid::python
