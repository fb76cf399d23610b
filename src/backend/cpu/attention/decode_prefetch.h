// Prefetches the rows that Decode will read next, in step with the products.
#pragma once

#include "backend/cpu/attention/panel.h"
#include "backend/cpu/tile/scratch.h"

namespace attention_grid::cpu::AG_TARGET {

AG_INLINE char* bytes_at(intptr_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Moves through some cache lines as the products read their rows. A burst of prefetches would
/// stall the core, and without any the hardware reaches half of the bandwidth. They go to the
/// first-level cache, which Zen 5 serves faster than the second even when a line leaves it unread.
struct Prefetcher {
  static constexpr int kShift = 20;

  /// The most lines that one call fetches.
  static constexpr int kMostLines = 32;

  struct Run {
    intptr_t begin;
    intptr_t end;
  };

  Run left;         ///< What is left of the current run.
  const Run* next;  ///< Those that follow it. The last is empty.
  int64_t rate;     ///< The step for each byte that is read, in fixed point.
  bool indirect;    ///< Whether the runs hold the addresses of the lines, or else the lines.

  /// For a read of `Bytes`, beside which up to `Ahead` bytes can be fetched.
  template <int Bytes, int Ahead = Bytes>
  AG_INLINE void fetch() {
    constexpr int kLines = ceil_div(Ahead, kCacheLine);
    static_assert(kLines <= kMostLines);
    if (indirect) {
      const char* first = bytes_at(left.begin & -int{sizeof(intptr_t)});
#pragma GCC unroll 32
      for (int i = 0; i < kLines; ++i)
        __builtin_prefetch(bytes_at(load<intptr_t>(first + i * sizeof(intptr_t))));
    } else {
#pragma GCC unroll 32
      for (intptr_t i = 0; i < kLines; ++i)
        __builtin_prefetch(bytes_at(left.begin + i * kCacheLine));
    }
    left.begin += (rate * Bytes + (1 << kShift) - 1) >> kShift;
    if (__builtin_expect(static_cast<int>(left.begin >= left.end), 0) != 0) {
      left = *next;
      if (left.begin != left.end) ++next;
    }
  }
};

/// The cache lines of up to three sets of rows, in the order in which memory delivers them fastest.
/// They are written out only if some set is not a single run: a load for each line's address costs
/// a tenth of the bandwidth.
class LineList {
 public:
  /// The most rows that add_runs() may take as one run.
  static constexpr int kLongestRun = 16;

  /// For blocks of rows of up to `bytes`, or their transposes.
  AG_INLINE LineList(Arena& arena, int64_t bytes)
      : lines_(
            arena.take<intptr_t>(kSets * ((kBlock + kStreams) * (bytes / kCacheLine + 1) + bytes) +
                                 2 * Prefetcher::kMostLines)) {}

  AG_INLINE void clear() {
    count_ = written_ = 0;
    pending_ = 0;
  }
  AG_INLINE int64_t count() const { return count_; }

  /// One rising stream, which the hardware runs ahead of.
  AG_INLINE void add_run(intptr_t start, int64_t bytes) {
    const int64_t count = ceil_div<int64_t>(start % kCacheLine + bytes, kCacheLine);
    runs_[pending_++] = {start, start + count * kCacheLine};
    count_ += count;
  }

  /// Runs of `bytes` that start at `start(run)`. A few at once are faster than one after another.
  AG_INLINE void add_runs(int runs, int64_t bytes, const auto& start) {
    write_pending();
    intptr_t* to = lines_ + count_;
    for (int run = 0; run < runs; run += kStreams) {
      const auto of = [&](int stream) { return start(lesser(run + stream, runs - 1)); };
      const Addresses starts = {of(0), of(1), of(2), of(3)};
      for (int64_t byte = 0; byte < bytes; byte += kCacheLine, to += kStreams) {
        store(to, starts + byte);
      }
    }
    count_ = written_ = to - lines_;
  }

  /// Ends the list. Starts at line `first`, and passes `lines` lines over reads of so many bytes.
  AG_INLINE Prefetcher over(int64_t first, int64_t lines, int64_t bytes) {
    const auto list = reinterpret_cast<intptr_t>(lines_);
    const bool indirect = written_ > 0 || pending_ == 0;
    const int64_t unit = indirect ? sizeof(intptr_t) : kCacheLine;
    if (indirect) {
      write_pending();
      for (int i = 0; i < Prefetcher::kMostLines; i += kStreams)
        store(lines_ + count_ + i, Addresses{} + list);
      runs_[pending_++] = {list, list + count_ * unit};
    }
    const intptr_t end = indirect ? runs_[0].end : list;
    runs_[pending_] = {end, end};
    const Prefetcher::Run* run = runs_;
    int64_t skipped = lesser(first, count_) * unit;
    for (; run->begin + skipped > run->end; ++run) skipped -= run->end - run->begin;
    const int64_t rate = (lines * unit << Prefetcher::kShift) / greater<int64_t>(bytes, 1);
    return {{run->begin + skipped, run->end}, run + 1, rate, indirect};
  }

 private:
  static constexpr int kSets = 3;
  static constexpr int kStreams = 4;
  static_assert(kBlock % (kStreams * kLongestRun) == 0);
  using Addresses = int64_t __attribute__((vector_size(kStreams * sizeof(int64_t))));

  AG_INLINE void write_pending() {
    for (const Prefetcher::Run* run = runs_; run < runs_ + pending_; ++run) {
      const int64_t end = written_ + (run->end - run->begin) / kCacheLine;
      Addresses next = run->begin + Addresses{0, 1, 2, 3} * kCacheLine;
      for (int64_t i = written_; i < end; i += kStreams, next += kStreams * kCacheLine)
        store(lines_ + i, next);
      written_ = end;
    }
    pending_ = 0;
  }

  intptr_t* lines_;
  int64_t count_ = 0;
  int64_t written_ = 0;  // The others are those of the pending runs.
  Prefetcher::Run runs_[kSets + 1] = {};
  int pending_ = 0;
};

}  // namespace attention_grid::cpu::AG_TARGET
