// The forward kernel. A thread block takes one tile of queries through the blocks of keys, a piece
// at a time, and each warp keeps the output of its own rows in registers.
//
// A piece's exponentials are relative to the maximum of its block, and are then multiplied by one
// factor for each query: exp(landmark's score - row_max) / (the block's sum) if the block is past,
// and exp(the maximum - row_max) if it is the query's own. A past block of several pieces first
// gets a *prepass*, with no values, for its maximum and sum.
#include <cfloat>
#include <vector>

#include "backend/cuda/backend.h"
#include "backend/cuda/common/blocks.h"
#include "backend/cuda/landmark/piece.h"
#include "backend/cuda/sm80/operands.h"
#include "problem/merge/problem.h"

namespace attention_grid::cuda {
namespace sm80::landmark {
namespace {

/// `out` and `stats` hold the results of `splits` runs of blocks, as batches one after another.
struct Job {
  LandmarkProblem p;
  Scoring scoring;
  int32_t slices = 1;  ///< Of the value dimension.
  int32_t splits = 1;
  Schedule schedule;  ///< Units are [B, H, splits, slices].
};

template <class K>
class Forward {
 public:
  using T = typename K::T;
  static constexpr int kM = K::kType == DType::f32 ? 1 : 2;
  static constexpr int kRows = kThreads / 32 * 16 * kM;

  /// What all threads have in common. It lies in shared memory because registers are scarce.
  struct Place {
    int64_t b = 0;
    int64_t out_batch = 0;
    int32_t h = 0;
    int32_t first_row = 0;
    int32_t first_column = 0;
    int32_t span_end = 0;  ///< The last row's.
    Span blocks;
    BlockList list = {};
    SlotRows<const T> k;
    SlotRows<const T> v;
  };

  struct Shared {
    SharedTile<K::kType, kRows, K::kHeadDim> q;
    SharedTile<K::kType, kPieceRows, K::kHeadDim> k;
    SharedTile<K::kType, kPieceRows, K::kHeadDim> v;
    RowStats prepasses[2 * kM][kThreads];
    int32_t span_ends[kRows];
    Place place;
  };

  AG_DEVICE explicit Forward(const Job& job)
      : job_(job), p_(job.p), shared_(ptx::shared_memory<Shared>()), at_(shared_.place) {
    AG_UNROLL
    for (RowStats& row : rows_) row.row_max = -FLT_MAX;
  }

  AG_DEVICE void run() {
    find_place();
    __syncthreads();
    Step step = first_from(at_.blocks.begin);
    load_queries(0);
    if (step.piece.exists()) step.piece.load(shared_.k, at_.k, true);
    while (step.piece.exists()) {
      finish_copies();
      if (!step.prepasses) step.piece.load(shared_.v, at_.v, false);
      const bool sees = step.piece.first < shared_.span_ends[warp_row() + 16 * kM - 1] &&
                        at_.first_row + warp_row() < p_.plan.queries;
      Sums<kM, kPieceRows / 8> scores = {};
      multiply_queries_and_keys(step.piece, sees, scores);
      finish_copies();
      const Step next = after(step);
      if (next.piece.exists()) next.piece.load(shared_.k, at_.k, true);
      if (K::kSliced && p_.head_dim > K::kHeadDim) load_queries(0);
      if (sees && step.prepasses) {
        prepass(step.piece, scores);
      } else if (sees) {
        weigh(step.piece, scores);
        multiply<kPieceRows>(out_, HeldFactor<K::kType, kM, kPieceRows / 8>{scores},
                             right_factor<Depth::down>(shared_.v, 0));
      }
      step = next;
    }
    finish_copies();
    write_output();
  }

 private:
  /// A row's maximum moves only when some row of the warp exceeds its own by a factor of 2^kSlack.
  static constexpr float kSlack = 4;

  struct Step {
    Piece piece;
    int32_t block = 0;
    bool prepasses = false;
  };

  AG_DEVICE static int warp_row() { return static_cast<int>(threadIdx.x / 32) * 16 * kM; }
  AG_DEVICE static int row_of(int r) { return warp_row() + 8 * r + lane_row(); }

  AG_DEVICE void find_place() {
    Place at;
    at.first_row = (job_.schedule.ranks - 1 - job_.schedule.place(at.b)) * kRows;
    at.first_column = take_axis(at.b, job_.slices) * K::kHeadDim;
    const int32_t split = take_axis(at.b, job_.splits);
    at.h = take_axis(at.b, p_.heads);
    if (threadIdx.x >= kRows) return;
    const int32_t row = at.first_row + static_cast<int32_t>(threadIdx.x);
    at.span_end = p_.span_end(at.b, lesser(row, p_.plan.queries - 1));
    shared_.span_ends[threadIdx.x] = at.span_end;
    if (threadIdx.x != kRows - 1) return;

    at.out_batch = split * p_.batch + at.b;
    at.list = p_.blocks(at.b);
    const int32_t blocks = at.list.block_of(at.span_end) + 1;
    const int32_t share = ceil_div(blocks, job_.splits);
    at.blocks = overlap({0, blocks}, {split * share, (split + 1) * share});
    at.k = key_slots<const T>(p_, p_.kv.k, at.b, at.h / p_.group(), p_.head_dim);
    at.v = key_slots<const T>(p_, p_.kv.v, at.b, at.h / p_.group(), p_.value_dim)
               .from_column(at.first_column);
    shared_.place = at;
  }

  AG_DEVICE Step first_from(int32_t block) const {
    for (; block < at_.blocks.end; ++block) {
      const Span tokens = at_.list.tokens(block);
      const Piece piece{tokens, tokens.begin};
      if (piece.first >= at_.span_end) break;
      if (piece.exists()) return {piece, block, piece.is_part() && piece.is_past(at_.span_end)};
    }
    return {};
  }

  AG_DEVICE Step after(Step step) const {
    step.piece.first += kPieceTokens;
    if (step.piece.exists() && step.piece.first < at_.span_end) return step;
    if (step.prepasses) return {{step.piece.block, step.piece.block.begin}, step.block, false};
    return first_from(step.block + 1);
  }

  AG_DEVICE void load_queries(int32_t column) {
    const SlotRows<const T> q(p_.q, at_.b, at_.h, nullptr, p_.plan.queries, p_.head_dim);
    shared_.q.template load_slots<kThreads>(q.from_column(column), at_.first_row);
  }

  AG_DEVICE void multiply_queries_and_keys(const Piece& piece, bool sees,
                                           Sums<kM, kPieceRows / 8>& products) {
    for (int32_t column = K::kHeadDim;; column += K::kHeadDim) {
      if (sees) {
        multiply<K::kHeadDim>(products, left_factor<Depth::along>(shared_.q, warp_row()),
                              right_factor<Depth::along>(shared_.k, 0));
      }
      if (!K::kSliced || column >= p_.head_dim) return;
      __syncthreads();
      load_queries(column);
      piece.load(shared_.k, at_.k.from_column(column), true);
      finish_copies();
    }
  }

  AG_DEVICE void prepass(const Piece& piece, Sums<kM, kPieceRows / 8>& scores) {
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const PieceRow row(scores, r);
      RowStats& stats = shared_.prepasses[r][threadIdx.x];
      if (piece.first == piece.block.begin) stats = {-kInfinity, 0};
      row.to_scores(job_.scoring, piece, piece.block.end);
      row.absorb_into(stats, job_.scoring);
    }
  }

  AG_DEVICE void weigh(const Piece& piece, Sums<kM, kPieceRows / 8>& scores) {
    const Scoring& scoring = job_.scoring;
    float gates[2 * kM];
    float sums[2 * kM];
    float norms[2 * kM];
    bool moves = false;
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const PieceRow row(scores, r);
      const int32_t span_end = shared_.span_ends[row_of(r)];
      const bool past = piece.is_past(span_end);
      const bool prepassed = past && piece.is_part();
      const float gate = row.to_scores(scoring, piece, span_end);
      const float highest = row.maximum();
      const RowStats& whole = shared_.prepasses[r][threadIdx.x];
      sums[r] = row.exponentiate(scoring, prepassed ? whole.row_max : highest);
      norms[r] = past ? inverse_or_zero(prepassed ? whole.sum : sums[r]) : 1;
      gates[r] = past ? gate : highest;
      moves |= (gates[r] - rows_[r].row_max) * scoring.to_log2 > kSlack;
    }
    if (ptx::ballot(moves) != 0) move_row_maxes(gates);
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const float factor = ptx::exp2((gates[r] - rows_[r].row_max) * scoring.to_log2) * norms[r];
      rows_[r].sum = fmaf(factor, sums[r], rows_[r].sum);
      PieceRow(scores, r).for_each([factor](int, float& x) { x *= factor; });
    }
  }

  AG_DEVICE void move_row_maxes(const float (&gates)[2 * kM]) {
    float factors[2 * kM];
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const float row_max = fmaxf(rows_[r].row_max, gates[r]);
      factors[r] = rebase(job_.scoring, rows_[r].row_max, row_max);
      rows_[r] = {row_max, rows_[r].sum * factors[r]};
    }
    scale_rows(factors);
  }

  AG_DEVICE void scale_rows(const float (&factors)[2 * kM]) {
    for_each_entry(out_, [&](int m, int n, int i) { out_[m][n][i] *= factors[2 * m + i / 2]; });
  }

  AG_DEVICE void write_output() {
    float factors[2 * kM];
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const int32_t row = at_.first_row + row_of(r);
      const bool writes = lane_column() == 0 && at_.first_column == 0 && row < p_.plan.queries;
      factors[r] = finish_row(p_, job_.scoring, at_.out_batch, at_.h, row, rows_[r], writes);
    }
    scale_rows(factors);
    stage(out_, shared_.q, warp_row(), 0);
    __syncthreads();
    const auto out =
        SlotRows<T>(p_.out, at_.out_batch, at_.h, nullptr, p_.plan.queries, p_.value_dim)
            .from_column(at_.first_column);
    shared_.q.template store<kThreads>([&](int row) { return out.at(at_.first_row + row); },
                                       out.columns);
  }

  const Job& job_;
  const LandmarkProblem& p_;
  Shared& shared_;
  const Place& at_;
  RowStats rows_[2 * kM];
  Sums<kM, K::kHeadDim / 8> out_ = {};
};

/// Column `column` of the batches of one split.
Strided of_split(Strided x, const Problem& p, int32_t split, int32_t column = 0) {
  x.data = static_cast<char*>(x.data) + x.offset(split * p.batch, 0, 0, column) * size_of(x.dtype);
  return x;
}

void join_splits(const Job& job, const Problem& p, Call& call) {
  const auto part = [&](const Problem& from, int32_t split) {
    if (!from.stats) return MergePart{from.out, {}, {}};
    return MergePart{of_split(from.out, p, split), of_split(from.stats, p, split),
                     of_split(from.stats, p, split, 1)};
  };
  std::vector<MergePart> parts(job.splits);
  for (int32_t split = 0; split < job.splits; ++split) parts[split] = part(job.p, split);
  kernels<MergeKernels>().forward(
      {parts.data(), job.splits, query_extents(p, p.value_dim), job.scoring.unit}, part(p, 0), {},
      call);
}

template <class K>
void run_forward(const LandmarkProblem& problem, Call& call) {
  Job job{problem, scoring_of(problem), 1, 1, {}};
  static_cast<Problem&>(job.p) = with_aligned_inputs(problem, K::kType, call);
  job.slices = greater(ceil_div(problem.value_dim, K::kHeadDim), 1);
  const int32_t tiles = ceil_div(problem.plan.queries, Forward<K>::kRows);
  const int64_t units = problem.batch * problem.heads * job.slices;

  // Few queries leave the GPU idle unless the keys are split too.
  constexpr int32_t kLeastKeys = 8 * kPieceRows;
  constexpr int32_t kMostSplits = 32;
  const int64_t room = 2 * limits_of(call.device()).multiprocessors / (units * tiles);
  job.splits = static_cast<int32_t>(
      clamped<int64_t>(lesser<int64_t>(room, problem.plan.keys / kLeastKeys), 1, kMostSplits));
  const int64_t bytes_per_head = int64_t{problem.plan.keys} * 2 * K::kHeadDim * size_of(K::kType);
  job.schedule = {units * job.splits, tiles, bytes_per_head / problem.group()};

  Extents extents = query_extents(problem, problem.value_dim);
  extents.batch *= job.splits;
  const bool in_place = job.splits == 1 && is_writable(problem.out, problem.value_dim, K::kType);
  if (!in_place) job.p.out = allocate_rows(extents, K::kType, call);
  if (job.splits > 1) {
    job.p.stats = allocate_rows({extents.batch, extents.heads, extents.rows, 2}, DType::f32, call);
  }
  launch_blocks<Forward<K>, kThreads, 2>(job, call);
  if (job.splits > 1) {
    join_splits(job, problem, call);
  } else if (!in_place) {
    sum_heads(job.p.out, 1, problem.out, extents, call);
  }
}

}  // namespace
}  // namespace sm80::landmark

void landmark_attention(const LandmarkProblem& problem, Call& call) {
  const DeviceGuard guard(call.device());
  sm80::landmark::with_shape(
      problem, [&]<class K>(K /*shape*/) { sm80::landmark::run_forward<K>(problem, call); });
}

}  // namespace attention_grid::cuda
