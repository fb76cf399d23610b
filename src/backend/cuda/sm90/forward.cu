// The forward kernel. A block keeps 128 queries and streams tiles of keys and values.
#include "backend/cuda/backend.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm90/instances.h"
#include "backend/cuda/sm90/schedule.h"
#include "backend/cuda/sm90/softmax.h"
#include "backend/cuda/sm90/source.h"

namespace attention_grid::cuda::sm90 {
namespace {

struct Arguments {
  Source q;
  Source k;
  Source v;
  Problem problem;
  Scoring scoring;
  Schedule schedule;
};

template <int kHeadDim>
struct Shared {
  static constexpr int kKeys = kHeadDim == 256 ? 64 : 128;
  static constexpr int kStages = kHeadDim == 64 ? 3 : 2;

  /// Queries in registers spare a third of the reads of shared memory in q.k, and free their
  /// buffer for the next job's at once.
  static constexpr bool kQueriesInRegisters = kHeadDim <= 128;

  /// The producer may write job n + 2 while the consumers still store the results of job n.
  static constexpr int kJobs = 4;

  SharedTile<kBlockRows, kHeadDim> q;
  SharedTile<kKeys, kHeadDim> k[kStages];
  SharedTile<kKeys, kHeadDim> v[kStages];
  alignas(16) uint64_t visible[kStages][kBlockRows][kKeys / kCell];  ///< Where `masked`.
  int32_t masked[kStages];
  Job jobs[kJobs];
  Agenda agenda;
  Ring<1> q_ring;
  Ring<kStages> k_ring;
  Ring<kStages> v_ring;
};

/// Loads the keys of step `n`, and returns the row that this thread named for them.
template <int kHeadDim>
AG_DEVICE int32_t load_keys(const Arguments& a, Shared<kHeadDim>& shared, const Item& item,
                            Tile tile, uint32_t n) {
  using S = Shared<kHeadDim>;
  const Plan& plan = a.problem.plan;
  const int32_t key = tile.index * S::kKeys + own_place<S::kKeys>();
  int32_t row = -1;
  if (tile) {
    row = tile.full ? plan.key_row(item.batch, item.head, key)
                    : seen_key_row(plan, a.schedule, item.batch, item.head, key);
  }
  ptx::Barrier& full = shared.k_ring.acquire(n);
  if (threadIdx.x == 0) shared.masked[n % S::kStages] = !tile.full;
  start_rows(shared.k[n % S::kStages], a.k, item.batch, item.kv_head, row, full);
  if (!tile.full) {
    const int32_t slot = item.tile * kBlockRows + ptx::fresh_thread();
    const RowSpans spans =
        tile && slot < plan.queries ? plan.row_spans(item.batch, item.head, slot) : RowSpans{};
    AG_NO_UNROLL
    for (int cell = 0; cell < S::kKeys / kCell; ++cell) {
      shared.visible[n % S::kStages][threadIdx.x][cell] = visible_cell_bits(
          plan, item.batch, item.head, slot, spans, tile.index * (S::kKeys / kCell) + cell);
    }
  }
  arrive_as_warp(full);
  return row;
}

/// Queries that see nothing take one step too, on zeros, which keeps the pipeline uniform.
template <int kHeadDim>
AG_DEVICE void load_queries(const Arguments& a, Shared<kHeadDim>& shared, uint32_t number,
                            int32_t tiles) {
  const Plan& plan = a.problem.plan;
  const Item& item = shared.agenda[number];
  const int32_t slot = item.tile * kBlockRows + ptx::fresh_thread();
  const int32_t row = slot < plan.queries ? plan.query_row(item.batch, item.head, slot) : -1;
  ptx::Barrier& full = shared.q_ring.acquire(number);
  Job& job = shared.jobs[number % Shared<kHeadDim>::kJobs];
  job.rows[threadIdx.x] = row;
  if (threadIdx.x == 0) job.steps = greater(tiles, 1), job.batch = item.batch, job.head = item.head;
  load_rows(shared.q, a.q, item.batch, item.head, tiles == 0 ? -1 : row, full);
}

template <int kHeadDim>
AG_DEVICE void produce(const Arguments& a, Shared<kHeadDim>& shared) {
  using S = Shared<kHeadDim>;
  uint32_t n = 0;
  uint32_t number = 0;

  // Values are used one step after their keys, and are loaded in that order.
  int32_t last_row = 0;
  const auto load_last_values = [&](const Item& item) {
    load_rows(shared.v[(n - 1) % S::kStages], a.v, item.batch, item.kv_head, last_row,
              shared.v_ring.acquire(n - 1));
  };

  shared.agenda.draw(a.schedule, 0);
  for (; shared.agenda.publish(number); ++number) {
    const Item& item = shared.agenda[number];
    Walk<kBlockRows, S::kKeys, false> walk(a.problem.plan, a.schedule, item);
    load_queries(a, shared, number, walk.left());
    bool first = true;
    do {
      if (walk.left() <= 1) shared.agenda.draw(a.schedule, number + 1);
      const int32_t row =
          load_keys(a, shared, item, walk.left() > 0 ? walk.next(a.schedule, item) : Tile{}, n);
      if (n > 0) load_last_values(shared.agenda[first ? number - 1 : number]);
      last_row = row, first = false, ++n;
    } while (walk.left() > 0);
  }
  load_last_values(shared.agenda[number - 1]);
  ptx::Barrier& full = shared.q_ring.acquire(number);
  if (threadIdx.x == 0) shared.jobs[number % S::kJobs].steps = -1;
  arrive_as_warp(full);
  ptx::wait_for_copies();
}

/// The steps of all of a block's jobs form one stream. Each step starts the scores of its keys and
/// the weighted values of the step before, and takes the softmax while the latter run.
template <DType kType, int kHeadDim>
class Consumer {
  using S = Shared<kHeadDim>;

 public:
  AG_DEVICE Consumer(const Arguments& a, S& shared, int warp)
      : a_(a), shared_(shared), warp_(warp), turns_(warp / 4) {}

  AG_DEVICE void run() {
    set_to_zero(out_);
    softmax_.reset();
    float factors[2];
    int32_t left = begin_job();
    shared_.k_ring.await(0);
    turns_.take();
    start_scores(0);
    turns_.pass();
    finish<0>(scores_);
    hide_and_release(0, shared_.masked[0] != 0, left == 1);
    softmax_.absorb(scores_, a_.scoring.to_log2, factors);
    pack<kType>(scores_, weights_);

    uint32_t n = 1;
    for (;; ++n) {
      const bool fresh = --left == 0;
      if (fresh) {
        ++job_;
        left = begin_job();
        if (left < 0) break;
      }
      shared_.k_ring.await(n);
      const bool masked = shared_.masked[n % S::kStages] != 0;
      turns_.take();
      start_scores(n);
      start_values(n - 1);
      turns_.pass();
      finish<1>(scores_);
      hide_and_release(n, masked, left == 1);
      const Softmax ended = softmax_;
      if (fresh) softmax_.reset();
      const bool moved = softmax_.absorb(scores_, a_.scoring.to_log2, factors);
      ptx::pin(scores_);
      // Returns at once. Its loop ends a basic block, and so keeps the assembler from moving the
      // wait below ahead of the exponentials.
      shared_.v_ring.await_unfenced(n - 1 + softmax_.late_zero());
      finish<0>(out_);
      shared_.v_ring.release(n - 1);
      pack<kType>(scores_, weights_);
      if (fresh) {
        store(ended);
        set_to_zero(out_);
      } else if (moved) {
        AG_UNROLL
        for (int i = 0; i < kHeadDim / 2; ++i) out_[i] *= factors[row_of(i)];
      }
    }
    start_values(n - 1);
    finish<0>(out_);
    store(softmax_);
  }

 private:
  /// Returns the number of its steps.
  AG_DEVICE int32_t begin_job() {
    shared_.q_ring.await(job_);
    const int32_t steps = uniform(shared_.jobs[job_ % S::kJobs].steps);
    if constexpr (S::kQueriesInRegisters) {
      shared_.q.read(16 * warp_, queries_);
      ptx::fence_async_shared();  // Or TMA could overwrite what ldmatrix has yet to read.
      shared_.q_ring.release(job_);
    }
    return steps;
  }

  AG_DEVICE void start_scores(uint32_t n) {
    const auto keys = shared_.k[n % S::kStages].rows_from(0);
    if constexpr (S::kQueriesInRegisters) {
      multiply<kType, kHeadDim, Result::set>(scores_, queries_, keys);
    } else {
      multiply<kType, kHeadDim, Result::set>(scores_, shared_.q.rows_from(warp_ / 4 * kGroupRows),
                                             keys);
    }
  }

  AG_DEVICE void start_values(uint32_t n) {
    shared_.v_ring.await(n);
    multiply<kType, S::kKeys, Result::add>(out_, weights_,
                                           shared_.v[n % S::kStages].columns_from(0));
  }

  AG_DEVICE int place(int r) const { return 16 * warp_ + 8 * r + ptx::lane() / 4; }

  AG_DEVICE void hide_and_release(uint32_t n, bool masked, bool last) {
    if (masked) {
      AG_UNROLL
      for (int r = 0; r < 2; ++r) {
        AG_UNROLL
        for (int cell = 0; cell < S::kKeys / kCell; ++cell) {
          const uint64_t bits =
              shared_.visible[n % S::kStages][place(r)][cell] >> 2 * (ptx::lane() % 4);
          AG_UNROLL
          for (int i = 0; i < 16; ++i) {
            const auto word = static_cast<uint32_t>(bits >> i / 8 * 32);
            float& score = scores_[32 * cell + i / 2 * 4 + 2 * r + i % 2];
            if ((word & 1U << (i / 2 % 4 * 8 + i % 2)) == 0) score = -kInfinity;
          }
        }
      }
    }
    shared_.k_ring.release(n);
    if (!S::kQueriesInRegisters && last) shared_.q_ring.release(job_);
  }

  /// Writes the results of the job before the current one.
  AG_DEVICE void store(const Softmax& softmax) {
    const Problem& p = a_.problem;
    const Job& job = shared_.jobs[(job_ - 1) % S::kJobs];
    AG_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int32_t row = job.rows[place(r)];
      const float factor = finish_row(p, a_.scoring, job.batch, job.head, row, softmax.stats(r),
                                      row >= 0 && ptx::lane() % 4 == 0);
      store_row<kType>(out_, r, factor, p.out.at<uint16_t>(job.batch, job.head, row), p.value_dim,
                       row >= 0);
    }
  }

  const Arguments& a_;
  S& shared_;
  const int warp_;
  const Turns turns_;
  uint32_t job_ = 0;
  Softmax softmax_;
  uint32_t queries_[kHeadDim / 4];
  float scores_[S::kKeys / 2];
  uint32_t weights_[S::kKeys / 4];
  float out_[kHeadDim / 2];
};

constexpr int kProducerRegisters = 40;

template <DType kType, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1) forward(const __grid_constant__ Arguments a) {
  auto& shared = ptx::shared_memory<Shared<kHeadDim>>();
  if (threadIdx.x == 0) {
    shared.q_ring.init();
    shared.k_ring.init();
    shared.v_ring.init();
  }
  ptx::fence_async_shared();
  __syncthreads();
  if (const int warp = warp_index(); warp < kProducerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    produce(a, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters<kProducerRegisters>>();
    Consumer<kType, kHeadDim>(a, shared, warp - kProducerWarps).run();
  }
}

}  // namespace

void attention(const Problem& p, Call& call) {
  with_instance(p, [&]<DType kType, int kHeadDim>() {
    using S = Shared<kHeadDim>;
    const int64_t key_bytes = int64_t{2} * p.plan.keys * (p.head_dim + p.value_dim);
    const Arguments a{
        make_source(p.q, {p.batch, p.heads, p.plan.queries, p.head_dim}, kBlockRows, call),
        make_source(p.kv.k, {p.batch, p.kv_heads, p.plan.keys, p.head_dim}, S::kKeys, call),
        make_source(p.kv.v, {p.batch, p.kv_heads, p.plan.keys, p.value_dim}, S::kKeys, call),
        p,
        scoring_of(p),
        make_schedule(p, {kBlockRows, S::kKeys}, ceil_div<int64_t>(key_bytes, p.group()), false,
                      call)};
    launch(forward<kType, kHeadDim>, {a.schedule.blocks, kThreads, sizeof(S)}, call, a);
  });
}

}  // namespace attention_grid::cuda::sm90
