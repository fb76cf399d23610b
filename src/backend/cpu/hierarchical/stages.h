// The form without a causal rule. A chunk's nodes see only each other. The summits of all chunks
// make a shorter sequence, the next *stage*, which is cut into chunks in its turn. Means go up
// through the stages, and results come down.
#pragma once

#include "backend/cpu/attention/panel.h"
#include "backend/cpu/hierarchical/chunk.h"
#include "core/scratch.h"

namespace attention_grid::cpu::AG_TARGET {

/// The columns of `stats`. The maximum and the sum are those of the softmax over what a node and
/// its ancestors see, and kInherited is the ancestors' share of that.
enum Column { kRowMax, kSum, kInherited, kColumns };

struct Stage {
  Sequence sequence;
  const Pyramid* shape;  ///< Of a chunk.
  int32_t level;         ///< In the whole pyramid.
  int32_t chunks;
  Strided q;
  Strided k;
  Strided v;
  Strided out;
  Gradients gradients;
};

/// What the workers share.
struct Stages {
  static constexpr int kChunkTokens = 512;

  /// The stages above the tokens have few chunks, for which all workers wait, so those are small.
  static constexpr int kUpperChunkNodes = 64;

  Stages(const HierarchicalProblem& problem, const Gradients* gradients, Call& call)
      : given(problem.attention),
        whole(problem.pyramid),
        lower(chunk_shape(whole, kChunkTokens)),
        upper(chunk_shape(whole, kUpperChunkNodes)) {
    const int32_t chunks = ceil_div(whole.length, lower.length);
    stages = call.allocate<Stage>(ceil_div(whole.levels, upper.levels));
    stages[0] = {sequence_of_tokens(problem, call),
                 &lower,
                 0,
                 chunks,
                 given.q,
                 given.kv.k,
                 given.kv.v,
                 given.out,
                 gradients == nullptr ? Gradients{} : *gradients};
    for (; stages[last].chunks > 1; ++last) {
      stages[last + 1] = above(stages[last], gradients != nullptr, call);
    }
  }

  Stage above(const Stage& below, bool training, Call& call) const {
    const int32_t length = below.chunks * whole.block;
    const auto rows = [&](int32_t heads, int width) {
      return allocate_tensor(kRealDType, {given.batch, heads, length, width}, call);
    };
    const auto of_queries = [&](int width) { return rows(given.heads, round_up(width, kLanes)); };
    const auto of_keys = [&](int width) { return rows(given.kv_heads, round_up(width, kLanes)); };
    Stage stage = {{length, {}, nullptr, rows(given.kv_heads, 1)},
                   &upper,
                   below.level + below.shape->levels,
                   ceil_div(length, upper.length),
                   of_queries(given.head_dim),
                   of_keys(given.head_dim),
                   of_keys(given.value_dim),
                   training ? Strided{} : of_queries(given.value_dim),
                   {}};
    if (training) {
      stage.gradients = {of_queries(given.value_dim),
                         of_queries(1),
                         of_queries(given.head_dim),
                         of_keys(given.head_dim),
                         of_keys(given.value_dim),
                         {},
                         {},
                         {}};
    }
    return stage;
  }

  /// Lifts every stage but the last, and then attends from the last down.
  template <class Worker>
  void run(double cost, Call& call) const {
    const int64_t chains = given.batch * given.kv_heads;
    const int workers = call.workers_for(chains * stages[0].chunks, cost);
    const auto workers_of = [&](const Stage& stage) {
      return static_cast<int>(lesser<int64_t>(workers, chains * stage.chunks));
    };
    auto* lower_team = make_workers<Worker>(call, workers, *this, lower);
    auto* upper_team =
        last == 0 ? nullptr : make_workers<Worker>(call, workers_of(stages[1]), *this, upper);
    for (int step = -last; step <= last; ++step) {
      const bool lifts = step < 0;
      const Stage* stage = stages + last - (lifts ? -step : step);
      const int64_t tasks = chains * stage->chunks;
      Worker* team = stage == stages ? lower_team : upper_team;
      call.for_each(workers_of(*stage), tasks, [&](int worker, int64_t turn) {
        // What was lifted last is the most likely to be in cache still.
        const int64_t task = lifts ? turn : tasks - 1 - turn;
        const int64_t chain = task / stage->chunks;
        team[worker].enter(stage,
                           {chain / given.kv_heads, static_cast<int32_t>(chain % given.kv_heads),
                            static_cast<int32_t>(task % stage->chunks)});
        lifts ? team[worker].lift() : team[worker].attend();
      });
    }
  }

  const Problem& given;
  const Pyramid& whole;
  Pyramid lower;
  Pyramid upper;
  Stage* stages;
  int last = 0;
};

/// Presents a chunk's nodes to the engine, as queries and as keys, one head at a time.
class StageWorker {
 public:
  StageWorker(Arena& arena, const Stages& stages, const Pyramid& shape)
      : stages_(stages),
        chunk_(arena, shape),
        problem_(stages.given),
        q_(tile(arena, problem_.head_dim)),
        k_(tile(arena, problem_.head_dim)),
        v_(tile(arena, problem_.value_dim)),
        stats_(arena.rows(kColumns, chunk_.size())),
        biases_(arena.take<Real>(chunk_.size())),
        seen_(arena.take<Span>(chunk_.summit())),
        spans_(arena.take<RowSpans>(chunk_.summit())) {
    problem_.heads = problem_.kv_heads = 1;
    problem_.plan.queries = problem_.plan.keys = chunk_.summit();
    problem_.plan.spans.data = spans_;
    problem_.q = as_tensor(q_);
    problem_.kv.k = as_tensor(k_);
    problem_.kv.v = as_tensor(v_);
    problem_.mods.bias = as_tensor({biases_, 0});
    problem_.stats = {stats_.data, kRealDType, 0, 0, 1, stats_.stride};
    for (int node = 0; seen_ != nullptr && node < chunk_.summit(); ++node) {
      seen_[node] = chunk_.shape.spans_of(node).near;
    }
  }

  void enter(const Stage* stage, const Site& site) {
    stage_ = stage;
    chunk_.assign(stage->sequence, site);
    chunk_.gather(stage->k, site.kv_head, problem_.head_dim, chunk_.shares, k_);
    chunk_.gather(stage->v, site.kv_head, problem_.value_dim, chunk_.shares, v_);
  }

 protected:
  static constexpr HeadGroup kHeadGroup = {0, 0, 0, 1};

  Tile tile(Arena& arena, int width) const { return arena.rows(chunk_.size(), width); }

  /// Calls `body(head)` for each query head, with its means in `q_`.
  void for_each_head(const auto& body) const {
    const int32_t group = stages_.given.group();
    for (int32_t head = chunk_.site.kv_head * group; head < (chunk_.site.kv_head + 1) * group;
         ++head) {
      chunk_.gather(stage_->q, head, problem_.head_dim, chunk_.shares, q_);
      body(head);
    }
  }

  /// The chunk's rows in a tensor of the next stage.
  Tile above(const Strided& tensor, int32_t head) const {
    return {tensor.at<Real>(chunk_.site.b, head, int64_t{chunk_.site.index} * chunk_.shape.block),
            tensor.row};
  }

  void send_up(Tile tile, const Strided& to, int32_t head) const {
    copy_rows(tile.from(chunk_.summit()), above(to, head), chunk_.shape.block,
              static_cast<int>(tile.stride));
  }

  /// Fills the summit from a tensor of the next stage, which `pick` names, or with zeros.
  void take_down(const auto& pick, int32_t head, Tile tile) const {
    const bool last = stage_ == stages_.stages + stages_.last;
    copy_rows(last ? kZeros : above(pick(stage_[1]), head), tile.from(chunk_.summit()),
              chunk_.shape.block, static_cast<int>(tile.stride));
  }

  void lift_keys() const {
    const int32_t head = chunk_.site.kv_head;
    send_up(k_, stage_[1].k, head);
    send_up(v_, stage_[1].v, head);
    const Tile counts = above(stage_[1].sequence.counts, head);
    for (int i = 0; i < chunk_.shape.block; ++i) *counts[i] = chunk_.counts[chunk_.summit() + i];
  }

  /// A token sees its own block too, and any other node only the block beside that.
  void write_tables() const {
    write_biases(chunk_.counts, biases_, chunk_.summit());
    for (int node = 0; node < chunk_.summit(); ++node) {
      spans_[node] = {chunk_.counts[node] == 0 ? Span{} : seen_[node], {}};
    }
    const int block = chunk_.shape.block;
    for (int node = 0; stage_->level > 0 && node < chunk_.length; ++node) {
      const int begin = (node / block ^ 1) * block;
      spans_[node].near = overlap(spans_[node].near, {begin, begin + block});
    }
  }

  /// Calls `body(node, entry)` for the nodes of a level that have an entry in the call's `stats`.
  void for_each_entry(int32_t head, int level, const auto& body) const {
    const Pyramid& whole = stages_.whole;
    const int own = stage_->level + level;
    if (own >= whole.levels) return;
    const int size = chunk_.shape.size(level);
    const int first = chunk_.site.index * size;
    const Strided& stats = stages_.given.stats;
    Real* entry = stats.at<Real>(chunk_.site.b, head, whole.starts[own] + first);
    const int start = chunk_.shape.starts[level];
    const int end = start + lesser(size, whole.size(own) - first);
    for (int node = start; node < end; ++node, entry += stats.row) body(node, entry, stats.column);
  }

  void read_stats(int32_t head, int first_level, int end_level) const {
    for (int level = first_level; level < end_level; ++level) {
      for_each_entry(head, level, [to = stats_](int node, const Real* entry, int64_t step) {
        for (int c = 0; c < kColumns; ++c) to[c][node] = entry[c * step];
      });
    }
  }

  const Stages& stages_;
  const Stage* stage_ = nullptr;
  Chunk chunk_;
  Problem problem_;
  Tile q_;
  Tile k_;
  Tile v_;
  Tile stats_;  // A row for each Column.

 private:
  Real* biases_;
  Span* seen_;
  RowSpans* spans_;
};

}  // namespace attention_grid::cpu::AG_TARGET
