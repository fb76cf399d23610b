// The warpgroup of the backward kernel that reads the plan and loads.
#pragma once

#include "backend/cuda/sm90/backward_shared.h"
#include "backend/cuda/sm90/softmax.h"

namespace attention_grid::cuda::sm90::backward {

template <int kHeadDim>
AG_DEVICE void produce_step(const Arguments& a, Shared<kHeadDim>& shared, const Item& item,
                            int32_t h, Tile tile, uint32_t n) {
  using S = Shared<kHeadDim>;
  constexpr int kShare = S::kQueries / kProducerWarps;
  Board<kHeadDim>& board = board_of(shared);
  const int32_t b = item.batch;
  const int32_t slot = tile.index * S::kQueries + own_place<S::kQueries>();
  const QueryTerms terms = a.scratch.terms_of(b, h)[slot];
  const int32_t row = terms.log_sum == kInfinity ? -1 : terms.row;
  const RowSpans spans =
      !tile.full && slot < a.plan.queries ? a.plan.row_spans(b, h, slot) : RowSpans{};

  ptx::Barrier& full = board.q_ring.acquire(n);
  Step<S::kQueries>& step = board.steps[n % S::kStages];
  const int place = step.lane_order(own_place<S::kQueries>());
  const bool large = fabsf(terms.row_max) * a.scoring.to_log2 > kLargeExponent;
  if (ptx::lane() < kShare) {
    step.offsets[place] = fmaf(large ? 0 : -terms.row_max, a.scoring.to_log2, -terms.log_sum);
    step.row_maxes[place] = large ? terms.row_max : 0;
    step.deltas[place] = row < 0 ? 0 : terms.delta;
  }
  const bool any_large = ptx::ballot(large) != 0;
  if (ptx::lane() == 0) reinterpret_cast<uint8_t*>(&step.notes.large)[threadIdx.x / 32] = any_large;
  if (!tile.full) {
    AG_NO_UNROLL
    for (int first = 0; first < kBlockRows / kCell; first += 32 / kShare) {
      const int cell = first + ptx::lane() / kShare;
      const uint64_t bits = visible_cell_bits(a.plan, b, h, slot, spans, 2 * item.tile + cell);
      step.visible[2 * cell][place] = static_cast<uint32_t>(bits);
      step.visible[2 * cell + 1][place] = static_cast<uint32_t>(bits >> 32);
    }
  }
  start_rows(shared.q[n % S::kStages], a.q, b, h, row, full);
  if (threadIdx.x < 32) {
    const int32_t earlier = a.visits == nullptr
                                ? 0
                                : earlier_visits<S::kQueries, kBlockRows>(a.plan, a.schedule, b, h,
                                                                          tile.index, item.tile);
    if (threadIdx.x == 0) {
      step.notes.masked = !tile.full;
      step.notes.tile = (b * a.scratch.heads + h) * (a.scratch.slots / S::kQueries) + tile.index;
      step.notes.earlier_visits = earlier;
    }
  }
  arrive_as_warp(full);
  load_rows(shared.dout[n % S::kStages], a.dout, b, h, row, board.dout_ring.acquire(n));
}

template <int kHeadDim>
AG_DEVICE void produce(const Arguments& a, Shared<kHeadDim>& shared) {
  using ItemWalk = Walk<Shared<kHeadDim>::kQueries, kBlockRows, true>;
  Board<kHeadDim>& board = board_of(shared);
  const Plan& plan = a.plan;
  const Schedule& schedule = a.schedule;
  uint32_t n = 0;
  for (uint32_t number = 0;; ++number) {
    Job& job = board.jobs[number % 2];
    board.agenda.draw(schedule, number);
    const Item& item = board.agenda[number];
    if (!board.agenda.publish(number)) {
      ptx::Barrier& full = board.key_ring.acquire(number);
      if (threadIdx.x == 0) job.steps = -1;
      return arrive_as_warp(full);
    }
    const int32_t b = item.batch;
    const int32_t slot = item.tile * kBlockRows + ptx::fresh_thread();
    const int32_t row = slot < plan.keys ? plan.key_row(b, item.head, slot) : -1;
    const int32_t seen_row = seen_key_row(plan, schedule, b, item.head, slot);
    const int32_t steps = ItemWalk(plan, schedule, item).left() * schedule.tiling.head_group;

    ptx::Barrier& full = board.key_ring.acquire(number);
    job.rows[threadIdx.x] = row;
    if (threadIdx.x == 0) {
      job.steps = steps, job.batch = b, job.slice = item.slice;
      job.head = item.head / schedule.tiling.head_group;
    }
    start_rows(shared.k, a.k, b, item.kv_head, seen_row, full);
    load_rows(shared.v, a.v, b, item.kv_head, seen_row, full);

    for (int32_t level = 0; level < schedule.tiling.head_group; ++level) {
      ItemWalk walk(plan, schedule, item);
      for (; walk.left() > 0; ++n) {
        produce_step(a, shared, item, item.head + level, walk.next(schedule, item), n);
      }
    }
  }
}

}  // namespace attention_grid::cuda::sm90::backward
