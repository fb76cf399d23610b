// Prefetches the rows that a kernel will need next, while its products run.
#pragma once

#include "backend/cpu/simd/vector.h"

namespace attention_grid::cpu::AG_TARGET {

/// Loading a block waits for memory with the arithmetic units idle, and a burst of prefetches would
/// wait just as long. So the rows are queued here, and the products fetch a few lines at a time.
class PrefetchQueue {
 public:
  /// With a `pace` above 1, so many times the usual bytes are fetched for each step of a product.
  AG_INLINE void clear(int pace = 1) {
    next_ = end_ = 0;
    pace_ = pace;
  }

  /// Queues the rows `first` to `first + count` of one head, or those that `map` has there.
  AG_INLINE void push(const Strided& tensor, int64_t b, int64_t head, const int32_t* map,
                      int32_t first, int32_t count, int width) {
    if (tensor.column != 1 || count <= 0 || width == 0 || end_ == kMostRuns) return;
    const int64_t size = size_of(tensor.dtype);
    const intptr_t start = reinterpret_cast<intptr_t>(tensor.data) + tensor.offset(b, head) * size;
    const int32_t joined = map == nullptr && tensor.row == width ? count : 1;
    runs_[end_++] = {start, tensor.row * size,         size * joined * width, 0, map,
                     first, first + count + 1 - joined};
  }

  /// Queues scratch memory.
  AG_INLINE void push(const Real* begin, const Real* end) {
    if (begin == end || end_ == kMostRuns) return;
    runs_[end_++] = {reinterpret_cast<intptr_t>(begin),
                     0,
                     (end - begin) * int64_t{sizeof(Real)},
                     0,
                     nullptr,
                     0,
                     1};
  }

  AG_INLINE void fetch(int64_t bytes) {
    bytes *= pace_;
    while (bytes > 0 && next_ < end_) {
      Run& run = runs_[next_];
      const intptr_t row = run.start + run.stride * (run.map != nullptr ? run.map[run.at] : run.at);
      const int64_t stop = lesser(run.done + bytes, run.bytes);
      int64_t done = run.done;
      for (; done < stop; done += kCacheLine) prefetch(row + done);
      bytes -= done - run.done;
      run.done = done < run.bytes ? done : 0;
      if (run.done == 0 && ++run.at == run.end) ++next_;
    }
  }

 private:
  /// Rows that lie back to back count as one.
  struct Run {
    intptr_t start;
    int64_t stride;
    int64_t bytes;  ///< Of a row.
    int64_t done;
    const int32_t* map;
    int32_t at;
    int32_t end;
  };

  static constexpr int kMostRuns = 32;

  Run runs_[kMostRuns];
  int next_ = 0;
  int end_ = 0;
  int pace_ = 1;
};

}  // namespace attention_grid::cpu::AG_TARGET
