// The backward kernel. A thread block takes each piece that starts in its range of slots through
// the tiles of queries that see it, with the five products of ordinary attention.
//
// A past block has a mean of dP under its inner softmax. The score of its token gets P (dP - mean),
// and that of its landmark (the block's weight) (mean - delta). In the own block, delta takes the
// place of the mean.
#include <utility>

#include "backend/cuda/backend.h"
#include "backend/cuda/common/blocks.h"
#include "backend/cuda/landmark/operands.h"
#include "backend/cuda/ptx/atomic.h"
#include "backend/cuda/sm80/operands.h"

namespace attention_grid::cuda {
namespace sm80::landmark {
namespace {

template <class K>
class Backward {
 public:
  /// What all threads have in common. It lies in shared memory because registers are scarce.
  struct Place {
    int64_t b = 0;
    int32_t kv_head = 0;
    int32_t slice = 0;
    int32_t rank = 0;
    int32_t range = 0;
    Piece piece{{}, -1};
    int32_t first_seer = 0;  ///< The first query that sees the piece.
  };

  struct Shared {
    Operands<K> operands;
    SharedTile<K::kType, kQueries, kPieceRows> probabilities;
    SharedTile<K::kType, kQueries, kPieceRows> gradients;
    Place place;
  };

  AG_DEVICE explicit Backward(const BackwardJob& job)
      : job_(job),
        p_(job.p),
        shared_(ptx::shared_memory<Shared>()),
        in_(shared_.operands),
        at_(shared_.place) {}

  AG_DEVICE void run() {
    if (threadIdx.x == 0) shared_.place = find_place();
    while (true) {
      if (threadIdx.x == 0) find_next_piece(shared_.place);
      __syncthreads();
      if (!at_.piece.exists()) return;
      take_piece();
      __syncthreads();
    }
  }

 private:
  using T = typename K::T;

  /// Two by two warps divide a result of 64 rows.
  using Quarter = Sums<2, K::kHeadDim / 16>;
  AG_DEVICE static int quarter_row() { return static_cast<int>(threadIdx.x / 32 % 2) * 32; }
  AG_DEVICE static int quarter_column() {
    return static_cast<int>(threadIdx.x / 64) * K::kHeadDim / 2;
  }

  AG_DEVICE Place find_place() const {
    Place at;
    at.rank = job_.schedule.place(at.b);
    at.slice = take_axis(at.b, job_.slices);
    at.kv_head = take_axis(at.b, p_.kv_heads);
    at.range = job_.round.begin + at.rank;
    return at;
  }

  AG_DEVICE bool is_sliced() const { return K::kSliced && job_.slices > 1; }

  /// The first piece that starts at `slot` or later.
  AG_DEVICE Piece piece_from(int32_t slot) const {
    const BlockList list = p_.blocks(at_.b);
    for (int32_t block = list.block_of(lesser(slot, list.keys)); block <= list.closed; ++block) {
      const Span tokens = list.tokens(block);
      const Piece piece{tokens,
                        tokens.begin + round_up(greater(slot - tokens.begin, 0), kPieceTokens)};
      if (piece.exists() || tokens.begin >= slot + kPieceRows) return piece;
    }
    return {};
  }

  AG_DEVICE bool is_in_round() const {
    const bool prepassed = at_.piece.is_part() && at_.piece.is_past(p_.plan.key_count(at_.b, 0));
    return job_.round.holds(prepassed ? at_.piece.block.begin / kPieceRows : 0);
  }

  AG_DEVICE void find_next_piece(Place& at) const {
    int32_t slot = at.piece.first + 1;
    while (at.range * kPieceRows < p_.plan.key_count(at.b, 0)) {
      at.piece = piece_from(greater(slot, at.range * kPieceRows));
      if (!at.piece.exists() || at.piece.first / kPieceRows > at.range) {
        at.range += job_.schedule.ranks;
      } else if (is_in_round()) {
        at.first_seer = first_where({0, p_.plan.queries}, [&](int32_t query) {
          return p_.span_end(at.b, query) > at.piece.first;
        });
        return;
      } else {
        slot = at.piece.first + 1;
      }
    }
    at.piece = {};
  }

  AG_DEVICE void take_piece() {
    const int32_t end_head = (at_.kv_head + 1) * p_.group();
    int32_t h = at_.first_seer < p_.plan.queries ? at_.kv_head * p_.group() : end_head;
    int32_t first = at_.first_seer / kQueries * kQueries;
    Quarter dk = {};
    Quarter dv = {};
    if (h < end_head && !is_sliced()) {
      in_.replace(job_, at_.b, h, first, at_.piece, 0);
      clear_landmark_if_unseen();
    }
    while (h < end_head) {
      stage_score_gradients(h, first);
      clear_idle_queries(h, first);
      __syncthreads();
      multiply<kQueries>(dv, left_factor<Depth::down>(shared_.probabilities, quarter_row()),
                         right_factor<Depth::down>(in_.dout, quarter_column()));
      multiply<kQueries>(dk, left_factor<Depth::down>(shared_.gradients, quarter_row()),
                         right_factor<Depth::down>(in_.q, quarter_column()));
      float* dq =
          job_.scratch.fragment(job_.scratch.copies > 1 ? at_.rank : 0, at_.b, h,
                                first + quarter_row(), at_.slice * K::kHeadDim + quarter_column());
      first += kQueries;
      if (first >= p_.plan.queries) {
        first = at_.first_seer / kQueries * kQueries;
        ++h;
      }
      __syncthreads();
      if (h < end_head && !is_sliced()) in_.load_queries(job_, at_.b, h, first, 0);
      add_query_gradient(dq);
    }
    for_each_entry(dk, [&](int m, int n, int i) { dk[m][n][i] *= job_.scoring.scale; });
    write(dk, job_.g.k, p_.head_dim, in_.k);
    write(dv, job_.g.v, p_.value_dim, in_.v);
  }

  /// A dS of 0 would not keep a NaN in that key out of dQ. Other keys are seen by the last query.
  AG_DEVICE void clear_landmark_if_unseen() {
    if (at_.piece.is_past(p_.span_end(at_.b, p_.plan.queries - 1))) return;
    __syncthreads();
    in_.k.template rewrite<kThreads>(
        [](uint32_t row, uint32_t word) { return row == kPieceTokens ? 0 : word; });
  }

  /// Likewise a query that sees nothing would bring its NaN into dK. Such queries come first.
  AG_DEVICE void clear_idle_queries(int32_t h, int32_t first_query) {
    const QueryTerms* terms = job_.scratch.terms_of(at_.b, h) + first_query;
    if (terms[0].log_sum != kInfinity) return;
    __syncthreads();
    in_.q.template rewrite<kThreads>(
        [&](uint32_t row, uint32_t word) { return terms[row].log_sum == kInfinity ? 0 : word; });
  }

  AG_DEVICE void stage_score_gradients(int32_t h, int32_t first_query) {
    const int32_t upper = first_query + warp_row() + lane_row();
    QueryTerms terms[2];
    int32_t span_ends[2];
    AG_UNROLL
    for (int r = 0; r < 2; ++r) {
      terms[r] = job_.scratch.terms_of(at_.b, h)[upper + 8 * r];
      span_ends[r] = span_end_or_zero(p_, at_.b, upper + 8 * r);
    }
    Scores scores = {};
    Scores gradients = {};
    finish_copies();
    // Slices come in the order of the forward pass, so that the scores round as they did there.
    for (int32_t slice = 0; slice < (K::kSliced ? job_.slices : 1); ++slice) {
      if (is_sliced()) in_.replace(job_, at_.b, h, first_query, at_.piece, slice);
      in_.add_products(scores, gradients);
    }
    if (is_sliced()) {
      if (at_.slice != job_.slices - 1)
        in_.replace(job_, at_.b, h, first_query, at_.piece, at_.slice);
      clear_landmark_if_unseen();
    }
    AG_UNROLL
    for (int r = 0; r < 2; ++r) {
      differentiate({scores, r}, {gradients, r}, terms[r], h, span_ends[r]);
    }
    stage(scores, shared_.probabilities, warp_row(), 0);
    stage(gradients, shared_.gradients, warp_row(), 0);
  }

  AG_DEVICE void differentiate(const PieceRow& row, const PieceRow& gradient,
                               const QueryTerms& terms, int32_t h, int32_t span_end) const {
    const Scoring& scoring = job_.scoring;
    const bool past = at_.piece.is_past(span_end);
    const bool prepassed = past && at_.piece.is_part();
    const float gate = row.to_scores(scoring, at_.piece, span_end);
    const float highest = row.maximum();
    BlockPrepass whole{{highest, 0}, 0};
    if (prepassed) whole = job_.prepass(at_.piece.block.begin / kPieceRows, at_.b, h, terms.row);
    const float sum = row.exponentiate(scoring, whole.stats.row_max);
    const float dot = row.dot(gradient);

    const float above = (past ? gate : highest) - terms.row_max;
    const float share = ptx::exp2(fmaf(above, scoring.to_log2, -terms.log_sum));
    const float norm = past ? inverse_or_zero(prepassed ? whole.stats.sum : sum) : 1;
    const float mean = past ? (prepassed ? whole.dot : dot) * norm : terms.delta;
    const float factor = share * norm;
    row.for_each([&](int i, float& x) {
      const bool hidden = x == 0;
      x *= factor;
      gradient[i] = hidden ? 0 : x * (gradient[i] - mean);
    });
    if (PieceRow::holds_landmark() && past && at_.piece.first == at_.piece.block.begin) {
      gradient.landmark() = share * (mean - terms.delta);
    }
  }

  AG_DEVICE void add_query_gradient(float* sums) {
    Quarter dq = {};
    multiply<kPieceRows>(dq, left_factor<Depth::along>(shared_.gradients, quarter_row()),
                         right_factor<Depth::down>(in_.k, quarter_column()));
    for_each_entry(dq, [&](int m, int n, int i) {
      if (i == 0) ptx::add_fragment(sums + 16 * m * job_.scratch.width + 128 * n, dq[m][n]);
    });
  }

  template <class Staging>
  AG_DEVICE void write(const Quarter& sums, const Strided& to, int32_t width, Staging& staging) {
    const auto rows =
        key_slots<T>(p_, to, at_.b, at_.kv_head, width).from_column(at_.slice * K::kHeadDim);
    __syncthreads();
    stage(sums, staging, quarter_row(), quarter_column());
    __syncthreads();
    staging.template store<kThreads>(
        [&](int row) {
          return at_.piece.row_in(rows, row, at_.piece.first == at_.piece.block.begin);
        },
        rows.columns);
  }

  const BackwardJob& job_;
  const LandmarkProblem& p_;
  Shared& shared_;
  Operands<K>& in_;
  const Place& at_;
};

template <class K>
void run_backward(const LandmarkProblem& p, const Gradients& gradients, Call& call) {
  BackwardJob job{p, gradients, scoring_of(p), {}, 1, {}, nullptr, {}};
  static_cast<Problem&>(job.p) = with_aligned_inputs(p, K::kType, call);
  job.g.out = with_aligned_rows(gradients.out, query_extents(p, p.value_dim), K::kType, call);
  job.slices = greater(ceil_div(widest(p), K::kHeadDim), 1);
  const int32_t ranges = ceil_div(p.plan.keys, kPieceRows);
  const int64_t units = p.batch * p.kv_heads * job.slices;

  // In a deterministic call a few thread blocks take all ranges in turn, each with its own dq.
  const int64_t room = 2 * limits_of(call.device()).multiprocessors / units;
  const auto copies = static_cast<int32_t>(
      call.deterministic() ? clamped<int64_t>(lesser<int64_t>(room, ranges), 1, 16) : 1);
  job.scratch = begin_backward(p, job.g, job.slices * K::kHeadDim, copies, call);

  // No piece holds a masked key, or the landmark of an empty block.
  for (const auto& [result, width] : {std::pair{&job.g.k, p.head_dim}, {&job.g.v, p.value_dim}}) {
    const Extents extents = key_extents(p, width);
    if (!is_writable(*result, width, K::kType)) *result = allocate_rows(extents, K::kType, call);
    if (p.plan.key_rows || p.landmark_slots) sum_heads({}, 0, *result, extents, call);
  }

  // A round should fill the GPU, but each of its ranges takes 16 bytes for every query.
  const bool prepasses = p.landmark_slots || p.period > kPieceRows;
  const int32_t length =
      prepasses ? lesser(ranges, static_cast<int32_t>(clamped<int64_t>(room, 32, 128))) : ranges;
  if (prepasses)
    job.prepasses = call.allocate<BlockPrepass>(length * p.batch * p.heads * p.plan.queries);
  const int64_t bytes_per_head =
      int64_t{p.plan.queries} * K::kHeadDim * (2 * size_of(K::kType) + 4);
  for (int32_t first = 0; first < ranges; first += length) {
    job.round = {first, first + length};
    job.schedule = {units, call.deterministic() ? copies : ranges - first, bytes_per_head};
    if (prepasses) prepass_blocks(job, call);
    launch_blocks<Backward<K>, kThreads, 2>(job, call);
  }

  end_backward(p, gradients, job.scratch, call);
  if (job.g.k.data != gradients.k.data)
    sum_heads(job.g.k, 1, gradients.k, key_extents(p, p.head_dim), call);
  if (job.g.v.data != gradients.v.data) {
    sum_heads(job.g.v, 1, gradients.v, key_extents(p, p.value_dim), call);
  }
}

}  // namespace
}  // namespace sm80::landmark

void landmark_attention_backward(const LandmarkProblem& problem, const Gradients& gradients,
                                 Call& call) {
  const DeviceGuard guard(call.device());
  sm80::landmark::with_shape(problem, [&]<class K>(K /*shape*/) {
    sm80::landmark::run_backward<K>(problem, gradients, call);
  });
}

}  // namespace attention_grid::cuda
