// Prefetches the rows that Decode will read next, in step with the products.
#pragma once

#include "backend/cpu/attention/panel.h"
#include "backend/cpu/tile/scratch.h"

namespace attention_grid::cpu::AG_TARGET {

AG_INLINE char* bytes_at(intptr_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Moves through a list of cache lines as the products read their rows. A burst of prefetches would
/// stall the core, and without any the hardware reaches half of the bandwidth. They go to the
/// first-level cache, which Zen 5 serves faster than the second even when a line leaves it unread.
struct Prefetcher {
  static constexpr int kShift = 20;

  /// The most lines that one call fetches.
  static constexpr int kMostLines = 32;

  const intptr_t* lines;
  int64_t last;  ///< The index at which it stops,
  int64_t at;    ///< the current one,
  int64_t rate;  ///< and its step for each byte that is read, all in fixed point.

  /// For a read of `Bytes`, beside which up to `Ahead` bytes can be fetched.
  template <int Bytes, int Ahead = Bytes>
  AG_INLINE void fetch() {
    constexpr int kLines = ceil_div(Ahead, kCacheLine);
    static_assert(kLines <= kMostLines);
    const intptr_t* first = lines + (at >> kShift);
#pragma GCC unroll 32
    for (int i = 0; i < kLines; ++i) __builtin_prefetch(bytes_at(first[i]));
    at = lesser(at + Bytes * rate, last);
  }
};

/// The cache lines of some rows, in the order in which memory delivers them fastest.
class LineList {
 public:
  /// The most rows that add_runs() may take as one run.
  static constexpr int kLongestRun = 16;

  /// For three blocks of rows of up to `bytes`, or their transposes.
  AG_INLINE LineList(Arena& arena, int64_t bytes)
      : lines_(arena.take<intptr_t>(3 * ((kBlock + kStreams) * (bytes / kCacheLine + 1) + bytes) +
                                    2 * Prefetcher::kMostLines)) {}

  AG_INLINE void clear() { count_ = 0; }
  AG_INLINE int64_t count() const { return count_; }

  /// One rising stream, which the hardware runs ahead of.
  AG_INLINE void add_run(intptr_t start, int64_t bytes) {
    const int64_t count = ceil_div<int64_t>(start % kCacheLine + bytes, kCacheLine);
    Addresses next = start + Addresses{0, 1, 2, 3} * kCacheLine;
    intptr_t* to = lines_ + count_;
    for (int64_t i = 0; i < count; i += kStreams, next += kStreams * kCacheLine)
      store(to + i, next);
    count_ += count;
  }

  /// Runs of `bytes` that start at `start(run)`. A few at once are faster than one after another.
  AG_INLINE void add_runs(int runs, int64_t bytes, const auto& start) {
    intptr_t* to = lines_ + count_;
    for (int run = 0; run < runs; run += kStreams) {
      const auto of = [&](int stream) { return start(lesser(run + stream, runs - 1)); };
      const Addresses starts = {of(0), of(1), of(2), of(3)};
      for (int64_t byte = 0; byte < bytes; byte += kCacheLine, to += kStreams) {
        store(to, starts + byte);
      }
    }
    count_ = to - lines_;
  }

  /// Starts at line `first`, and passes `lines` lines over reads of so many bytes.
  AG_INLINE Prefetcher over(int64_t first, int64_t lines, int64_t bytes) {
    const Addresses cached = Addresses{} + reinterpret_cast<intptr_t>(lines_);
    for (int i = 0; i < Prefetcher::kMostLines; i += kStreams) store(lines_ + count_ + i, cached);
    constexpr int kShift = Prefetcher::kShift;
    return {lines_, count_ << kShift, lesser(first, count_) << kShift,
            ceil_div(lines << kShift, greater<int64_t>(bytes, 1))};
  }

 private:
  static constexpr int kStreams = 4;
  static_assert(kBlock % (kStreams * kLongestRun) == 0);
  using Addresses = int64_t __attribute__((vector_size(kStreams * sizeof(int64_t))));

  intptr_t* lines_;
  int64_t count_ = 0;
};

}  // namespace attention_grid::cpu::AG_TARGET
