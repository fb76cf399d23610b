// The warpgroups of the backward kernel that compute. Scores are transposed, keys by queries, so
// that P and dS are already the left operands of dv += P dout and dk += dS q. Only dq = dS' k needs
// dS in shared memory.
#pragma once

#include "backend/cuda/ptx/atomic.h"
#include "backend/cuda/sm90/backward_shared.h"

namespace attention_grid::cuda::sm90::backward {

template <DType kType, int kHeadDim>
class Consumer {
  using S = Shared<kHeadDim>;
  static constexpr int kQueries = S::kQueries;

 public:
  AG_DEVICE Consumer(const Arguments& a, S& shared, int warp)
      : a_(a), shared_(shared), board_(board_of(shared)), warp_(warp) {}

  AG_DEVICE void run() {
    uint32_t n = 0;
    for (uint32_t number = 0;; ++number) {
      board_.key_ring.await(number);
      const Job& job = board_.jobs[number % 2];
      const int32_t steps = uniform(job.steps);
      if (steps < 0) break;
      const int column = S::kSlices == 1 ? 0 : uniform(job.slice) * S::kColumns;
      set_to_zero(dk_);
      set_to_zero(dv_);
      for (const uint32_t end = n + steps; n != end; ++n) step(n, column);
      board_.key_ring.release(number);
      report_visit();
      store(dk_, a_.scoring.scale, a_.dk, a_.k.width - column, job, column);
      store(dv_, 1, a_.dv, a_.v.width - column, job, column);
    }
    if (S::kStagesPieces) ptx::wait_bulk();
  }

 private:
  /// Each product starts as early as its operands allow, so that it runs during the arithmetic.
  AG_DEVICE void step(uint32_t n, int column) {
    const Step<kQueries>& step = board_.steps[n % S::kStages];
    const auto& q = shared_.q[n % S::kStages];
    const auto& dout = shared_.dout[n % S::kStages];
    const int first_row = warp_ / 4 * kGroupRows;

    float p[kQueries / 2];
    float ds[kQueries / 2];
    board_.q_ring.await(n);
    const Notes notes = step.notes;
    multiply<kType, kHeadDim, Result::set>(p, shared_.k.rows_from(first_row), q.rows_from(0));
    board_.dout_ring.await(n);
    multiply<kType, kHeadDim, Result::set>(ds, shared_.v.rows_from(first_row), dout.rows_from(0));

    uint32_t p_pairs[kQueries / 4];
    finish<1>(p);
    to_probabilities(p, step, notes);
    pack<kType>(p, p_pairs);
    const auto start_dv = [&] {
      multiply<kType, kQueries, Result::add>(dv_, p_pairs, dout.columns_from(column));
    };
    if constexpr (kQueries == 64) {
      start_dv();
      finish<1>(ds);
      for_columns(step.deltas, [&](int i, float delta) { ds[i] = p[i] * (ds[i] - delta); });
    } else {
      // The wider tile has no registers to keep P unrounded, and those of a running product may
      // not be read.
      finish<0>(ds);
      for_columns(step.deltas, [&](int i, float delta) {
        const auto rounded = static_cast<uint16_t>(p_pairs[i / 2] >> i % 2 * 16);
        ds[i] = ptx::widen<kType>(rounded) * (ds[i] - delta);
      });
      ptx::pin(ds);
      start_dv();
    }

    uint32_t ds_pairs[kQueries / 4];
    pack<kType>(ds, ds_pairs);
    shared_.ds[n % 2].write(16 * warp_, ds_pairs);
    ptx::fence_async_shared();
    arrive_as_warp(board_.ds_full[n % 2]);
    report_visit();

    // Each warpgroup takes 64 queries by 64 columns of dq, over all keys.
    const int first_query = kQueries == 64 ? 0 : first_row;
    const int first_column = kQueries == 64 ? column + warp_ / 4 * kPanel : 0;
    const int64_t strip = int64_t{notes.tile} * (kQueries / 16) + first_query / 16 + warp_ % 4;
    const int64_t piece = strip * (kHeadDim / kPanel) + first_column / kPanel;
    float dq[32];
    const auto start_dq = [&] {
      board_.ds_full[n % 2].wait(n / 2 % 2);
      multiply<kType, kBlockRows, Result::set>(dq, shared_.ds[n % 2].columns_from(first_query),
                                               shared_.k.columns_from(first_column));
    };
    const auto start_dk = [&] {
      multiply<kType, kQueries, Result::add>(dk_, ds_pairs, q.columns_from(column));
    };
    if constexpr (S::kStages > 1) {
      start_dq();
      start_dk();
      finish<1>(dv_, dq);
      board_.dout_ring.release(n);
      add_piece(dq, piece, notes.earlier_visits);
      finish<0>(dk_);
      board_.q_ring.release(n);
    } else {
      // With one buffer, the next queries load while dq is computed.
      start_dk();
      finish<0>(dv_, dk_);
      board_.dout_ring.release(n);
      board_.q_ring.release(n);
      start_dq();
      finish<0>(dq);
      add_piece(dq, piece, notes.earlier_visits);
    }
  }

  AG_DEVICE void to_probabilities(float (&p)[kQueries / 2], const Step<kQueries>& step,
                                  const Notes& notes) const {
    if (notes.large != 0)
      for_columns(step.row_maxes, [&](int i, float row_max) { p[i] -= row_max; });
    if (notes.masked != 0) {
      const uint32_t bit = 1U << (warp_ % 2 * 16 + ptx::lane() / 4);
      for_columns(step.visible[warp_ / 2], [&](int i, uint32_t word) {
        if ((word & bit << 8 * row_of(i)) == 0) p[i] = -kInfinity;
      });
    }
    for_columns(step.offsets, [&](int i, float offset) {
      p[i] = ptx::exp2(fmaf(p[i], a_.scoring.to_log2, offset));
    });
  }

  AG_DEVICE void add_piece(const float (&dq)[32], int64_t index, int32_t earlier_visits) {
    Piece* sums = reinterpret_cast<Piece*>(a_.scratch.dq) + index;
    if (a_.visits != nullptr) {
      unreported_ = static_cast<int32_t>(index);
      while (ptx::load_acquire(a_.visits + index) != earlier_visits) {
      }
    }
    if constexpr (S::kStagesPieces) {
      Piece& staged = reinterpret_cast<Piece*>(&shared_ + 1)[warp_];
      ptx::wait_bulk_read();
      ptx::sync_warp();
      AG_UNROLL
      for (int j = 0; j < 8; ++j) {
        staged.fragments[j][ptx::lane()] = {dq[4 * j], dq[4 * j + 1], dq[4 * j + 2], dq[4 * j + 3]};
      }
      ptx::fence_async_shared();
      ptx::sync_warp();
      if (ptx::elect_one()) {
        if (a_.visits != nullptr) ptx::fence_async_global();
        ptx::add_bulk(sums, staged);
      }
    } else {
      AG_UNROLL
      for (int j = 0; j < 8; ++j) {
        ptx::add_fragment(sums->fragments[j]->entry,
                          reinterpret_cast<const float(&)[4]>(dq[4 * j]));
      }
    }
  }

  /// In deterministic mode, lets the next key tile add to the piece that this warp added to last.
  /// Called a while after add_piece(), when the sum has most likely landed.
  AG_DEVICE void report_visit() {
    if (unreported_ < 0) return;
    if constexpr (S::kStagesPieces) {
      ptx::wait_bulk();
      ptx::fence_async_global();
    }
    ptx::sync_warp();
    if (ptx::lane() == 0) ptx::increment_release(a_.visits + unreported_);
    unreported_ = -1;
  }

  AG_DEVICE void store(const float (&sums)[S::kColumns / 2], float factor, const Strided& to,
                       int width, const Job& job, int column) const {
    AG_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int32_t row = job.rows[16 * warp_ + 8 * r + ptx::lane() / 4];
      if (to.dtype != DType::f32) {
        store_row<kType>(sums, r, factor, to.at<uint16_t>(job.batch, job.head, row) + column, width,
                         row >= 0);
      } else if (row >= 0) {
        auto* pairs =
            reinterpret_cast<Vector<float, 2>*>(to.at<float>(job.batch, job.head, row) + column);
        AG_UNROLL
        for (int j = 0; j < S::kColumns / 8; ++j) {
          const float* pair = sums + 4 * j + 2 * r;
          if (8 * j < width) pairs[4 * j + ptx::lane() % 4] = {pair[0] * factor, pair[1] * factor};
        }
      }
    }
  }

  const Arguments& a_;
  S& shared_;
  Board<kHeadDim>& board_;
  const int warp_;
  int32_t unreported_ = -1;  ///< The index of a piece.
  float dk_[S::kColumns / 2];
  float dv_[S::kColumns / 2];
};

}  // namespace attention_grid::cuda::sm90::backward
