// The resources of one call to an op.
#pragma once

#include <cstddef>
#include <vector>

#include "attention_grid/context.h"
#include "core/portable.h"

namespace attention_grid {

/// The instruction sets that the CPU's kernels are compiled for.
enum class Isa : uint8_t { baseline, avx2, avx512, avx512_bf16, neon, neon_bf16 };

/// Fills in the defaults of a Context, and holds scratch memory until the op returns.
class Call {
 public:
  /// The device's own memory, for a Context with no allocator.
  struct Heap {
    void* (*allocate)(std::size_t bytes, Device device, void* stream);
    void (*release)(void* block, Device device, void* stream) noexcept;
  };

  static Heap host_heap();

  /// Ops get theirs from Backend::begin.
  Call(const Context& context, Device device, Heap heap, Isa isa = Isa::baseline);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  AG_INLINE const Context& context() const { return context_; }
  AG_INLINE Device device() const { return device_; }
  AG_INLINE bool on_host() const { return device_.kind == DeviceKind::cpu; }
  AG_INLINE Isa isa() const { return isa_; }
  AG_INLINE void set_isa(Isa isa) { isa_ = isa; }
  AG_INLINE void* stream() const { return context_.stream; }
  AG_INLINE bool deterministic() const { return context_.deterministic; }

  /// Uninitialised memory on the call's device. Not to be called from a worker.
  template <class T>
  [[gnu::always_inline]] T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(static_cast<std::size_t>(count) * sizeof(T)));
  }

  AG_INLINE std::size_t bytes_held() const { return bytes_held_; }

  /// When it ends, releases what was allocated while it lived.
  class Scope {
   public:
    explicit Scope(Call& call);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Call& call_;
    std::size_t blocks_;
    std::size_t bytes_held_;
  };

  /// How many workers to use for `tasks` tasks that take about `cost` multiply-adds in all.
  int workers_for(int64_t tasks, double cost) const;

  /// Calls `body(worker, task)` for each task in [0, tasks). Workers draw tasks in rising order, so
  /// a task may wait for an earlier one. `body` does not throw.
  template <class Body>
  [[gnu::always_inline]] void for_each(int workers, int64_t tasks, const Body& body) const {
    run(workers, tasks, &body, [](const void* state, int worker, int64_t task) {
      (*static_cast<const Body*>(state))(worker, task);
    });
  }

 private:
  void* allocate_bytes(std::size_t bytes);
  void release_to(std::size_t blocks);
  void run(int workers, int64_t tasks, const void* state,
           void (*body)(const void* state, int worker, int64_t task)) const;

  Context context_;
  Device device_;
  Heap heap_;
  Isa isa_;
  std::vector<void*> blocks_;
  std::size_t bytes_held_ = 0;
};

}  // namespace attention_grid
