// Per-worker state and its scratch memory, cut from one allocation.
#pragma once

#include <new>

#include "backend/cpu/tile/product.h"
#include "core/call.h"

namespace attention_grid::cpu::AG_TARGET {

/// Hands out consecutive pieces of a block. Without a block it only adds up their sizes.
class Arena {
 public:
  AG_INLINE explicit Arena(char* block = nullptr) : block_(block) {}

  template <class T>
  AG_INLINE T* take(int64_t count) {
    char* piece = block_ == nullptr ? nullptr : block_ + used_;
    used_ += round_up<int64_t>(count * sizeof(T), 64);
    return reinterpret_cast<T*>(piece);
  }

  /// A tile with room to round both sizes up to whole vectors.
  AG_INLINE Tile tile(int64_t rows, int columns) {
    const int64_t stride = tile_stride(columns);
    return {take<Real>(round_up<int64_t>(rows, kLanes) * stride), stride};
  }

  /// A tile with no gaps between its rows, for work that goes row by row.
  AG_INLINE Tile rows(int64_t count, int columns) {
    const int64_t stride = round_up(columns, kLanes);
    return {take<Real>(count * stride), stride};
  }

  /// A tile that is one panel wide and has no gaps between its rows.
  AG_INLINE Tile panel(int64_t rows) {
    return {take<Real>(round_up<int64_t>(rows, kLanes) * kPanel), kPanel};
  }

  AG_INLINE int64_t used() const { return used_; }

 private:
  char* block_;
  int64_t used_ = 0;
};

/// Builds `count` objects as T(arena, arguments...). They need no destruction. One that writes
/// its own members often should be aligned to a cache line, which it else shares with the next.
template <class T, class... Arguments>
AG_INLINE T* make_workers(Call& call, int64_t count, const Arguments&... arguments) {
  Arena sizes;
  [[maybe_unused]] const T measured(sizes, arguments...);
  const int64_t each = sizes.used();
  Arena block(call.allocate<char>(count * (each + round_up<int64_t>(sizeof(T), 64))));
  T* workers = block.take<T>(count);
  char* scratch = block.take<char>(count * each);
  // Many constructors are worth a thread, and so is one whose first write clears a huge page.
  const int builders = call.workers_for(clamped(count * each >> 22, count / 16, count), 1e9);
  call.for_each(builders, count, [&](int /*builder*/, int64_t i) {
    Arena arena(scratch + i * each);
    ::new (workers + i) T(arena, arguments...);
  });
  return workers;
}

/// While it lives, results below the normal range become 0. Probabilities often are that small, and
/// many x86 processors take a hundred cycles over each.
class FlushToZero {
 public:
#ifdef __x86_64__
  AG_INLINE FlushToZero() : saved_(__builtin_ia32_stmxcsr()) {
    __builtin_ia32_ldmxcsr(saved_ | 0x8000);
  }
  AG_INLINE ~FlushToZero() { __builtin_ia32_ldmxcsr(saved_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  unsigned saved_;
#endif
};

}  // namespace attention_grid::cpu::AG_TARGET
