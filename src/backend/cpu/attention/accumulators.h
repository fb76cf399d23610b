// Where the backward pass sums the gradients of k and v.
#pragma once

#include "backend/cpu/tile/rows.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu::AG_TARGET {

/// One KV head of one sequence, while it is being summed in one of the *slots* of the buffers.
struct Chain {
  int64_t b;
  int32_t kv_head;
  int64_t slot = 0;
};

/// The sums for k or v: the gradient itself if it has whole vectors of Real, and else a buffer.
class Accumulator {
 public:
  Accumulator() = default;

  /// With no slots, the runs work on the gradient as it is, and nothing is cleared or written.
  Accumulator(const Problem& problem, const Strided& gradient, int width, int64_t slots,
              Call& call);

  /// What the runs add to, with a row for each key.
  Strided sums(Chain chain) const;

  void clear(Chain chain, Span keys) const;
  void write(Chain chain, Span keys) const;

  /// The same for all keys. Where lists name few of them, the others are only written, as zeros.
  void clear_all(Chain chain) const;
  void write_all(Chain chain) const;

 private:
  Tile tile(Chain chain) const;
  bool is_sparse() const;
  void for_each_listed(Chain chain, const auto& body) const;

  const Problem* problem_ = nullptr;
  Strided gradient_;
  int width_ = 0;  // 0 with no slots.
  Real* buffers_ = nullptr;
};

}  // namespace attention_grid::cpu::AG_TARGET
