// What a worker does with one chunk of a stage, forward and backward.
#include "backend/cpu/attention/gradient.h"
#include "backend/cpu/attention/walker.h"
#include "backend/cpu/hierarchical/entry.h"
#include "backend/cpu/hierarchical/stages.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

class Forward : public StageWorker {
 public:
  Forward(Arena& arena, const Stages& stages, const Pyramid& shape)
      : StageWorker(arena, stages, shape),
        out_(tile(arena, problem_.value_dim)),
        own_(arena.take<Real>(chunk_.size())),
        walker_(arena, problem_, nullptr, kPanels) {
    problem_.out = as_tensor(out_);
  }

  void lift() const {
    lift_keys();
    for_each_head([&](int32_t head) { send_up(q_, stage_[1].q, head); });
  }

  void attend() {
    write_tables();
    const int levels = chunk_.shape.levels;
    for_each_head([&](int32_t head) {
      fill(stats_.data, kColumns * stats_.stride, 0);
      read_stats(head, levels, levels + 1);
      for (int first = 0; first < chunk_.summit(); first += kPanels * kPanel) {
        walker_.run(kHeadGroup, first, kPanels);
      }
      for (int level = levels - 1; level >= 0; --level) {
        for (int first = 0; first < chunk_.shape.size(level); first += kPanel) join(level, first);
        for_each_entry(head, level, [from = stats_](int node, Real* entry, int64_t step) {
          for (int c = 0; c < kColumns; ++c) entry[c * step] = from[c][node];
        });
      }
      take_down([](const Stage& next) { return next.out; }, head, out_);
      chunk_.spread(out_, problem_.value_dim, stats_[kInherited], own_);
      chunk_.scatter(out_, stage_->out, head, problem_.value_dim);
    });
  }

 private:
  static constexpr int kPanels = 64 / kPanel;

  /// Joins the softmax of a panel of nodes with that of their parents, which has been joined.
  void join(int level, int first) const {
    const int count = lesser(kPanel, chunk_.shape.size(level) - first);
    const int node = chunk_.shape.starts[level] + first;
    Softmax own;
    Softmax inherited;
    own.reset();
    inherited.reset();
    for (int i = 0; i < count; ++i) {
      own.row_max[i] = stats_[kRowMax][node + i];
      own.sum[i] = stats_[kSum][node + i];
      const int parent = chunk_.shape.starts[level + 1] + (first + i) / 2;
      if (chunk_.counts[node + i] == 0 || stats_[kSum][parent] == 0) continue;
      inherited.row_max[i] = stats_[kRowMax][parent];
      inherited.sum[i] = stats_[kSum][parent];
    }
    own.join(inherited, 1);
    for (int i = 0; i < count; ++i) {
      const auto share = [total = own.sum[i]](Real part) { return part == 0 ? 0 : part / total; };
      own_[node + i] = share(stats_[kSum][node + i] * own.keep[i]);
      stats_[kInherited][node + i] = share(inherited.sum[i] * inherited.keep[i]);
      stats_[kRowMax][node + i] = own.row_max[i];
      stats_[kSum][node + i] = own.sum[i];
    }
  }

  Tile out_;
  Real* own_;
  Walker<Tiled> walker_;
};

// A logit's gradient is its probability times dout.v - dout.out. Both terms pool over a node's
// tokens with its share of their softmax. The engine gets the second as the gradient of its
// log-sum-exp, and an output of 0 so that it adds no such term of its own.
class Backward : public StageWorker {
 public:
  Backward(Arena& arena, const Stages& stages, const Pyramid& shape)
      : StageWorker(arena, stages, shape),
        dout_(tile(arena, problem_.value_dim)),
        dots_(tile(arena, 1)),
        dq_(tile(arena, greater(problem_.head_dim, problem_.value_dim))),
        dk_(tile(arena, problem_.head_dim)),
        dv_(tile(arena, problem_.value_dim)),
        gradients_{as_tensor(dout_), as_tensor(dots_), {}, {}, {}, {}, {}, {}},
        engine_(arena, problem_, gradients_, nullptr, kPanels) {
    dq_.stride = q_.stride;
    gradients_.q = as_tensor(dq_);
    problem_.out = as_tensor(kZeros);
  }

  void lift() const {
    lift_keys();
    for_each_head([&](int32_t head) {
      gather_upstream(head);
      send_up(q_, stage_[1].q, head);
      send_up(dout_, stage_[1].gradients.out, head);
      send_up(dots_, stage_[1].gradients.lse, head);
    });
  }

  void attend() {
    write_tables();
    fill(dk_.data, chunk_.summit() * dk_.stride, 0);
    fill(dv_.data, chunk_.summit() * dv_.stride, 0);
    for_each_head([&](int32_t head) {
      gather_upstream(head);
      for (int first = 0; first < chunk_.summit(); first += kPanels * kPanel) {
        engine_.run(kHeadGroup, first, {as_tensor(dk_), as_tensor(dv_), false, nullptr, nullptr});
      }
      deliver(dq_, &Gradients::q, head, problem_.head_dim);
    });
    deliver(dk_, &Gradients::k, chunk_.site.kv_head, problem_.head_dim);
    deliver(dv_, &Gradients::v, chunk_.site.kv_head, problem_.value_dim);
  }

 private:
  static constexpr int kPanels = 64 / kPanel;

  void gather_upstream(int32_t head) const {
    fill(stats_.data, kColumns * stats_.stride, 0);
    read_stats(head, 0, chunk_.shape.levels);
    const int width = problem_.value_dim;
    chunk_.gather(stage_->gradients.out, head, width, stats_[kInherited], dout_);
    if (stage_->level > 0) {
      return chunk_.gather(stage_->gradients.lse, head, 1, stats_[kInherited], dots_);
    }
    const Tile out = {dq_.data, dout_.stride};
    chunk_.load(stage_->out, head, width, out);
    for (int first = 0; first < chunk_.shape.starts[1]; first += kLanes) {
      Vec sums[kLanes] = {};
      for (int c = 0; c < width; c += kLanes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          sums[i] = fma(load(out[first + i] + c), load(dout_[first + i] + c), sums[i]);
        }
      }
      const Vec dots = sum_each(sums);
      for (int i = 0; i < kLanes; ++i) store(dots_[first + i], splat(-dots[i]));
    }
    chunk_.pool(dots_, 1, stats_[kInherited]);
  }

  void deliver(Tile tile, Strided Gradients::*tensor, int32_t head, int width) const {
    take_down([tensor](const Stage& next) { return next.gradients.*tensor; }, head, tile);
    chunk_.spread(tile, width, chunk_.shares);
    chunk_.scatter(tile, stage_->gradients.*tensor, head, width);
  }

  Tile dout_;
  Tile dots_;
  Tile dq_;  // Holds the output until the engine runs.
  Tile dk_;
  Tile dv_;
  Gradients gradients_;
  Gradient engine_;
};

}  // namespace

void bidirectional_hierarchy(const HierarchicalProblem& problem, Call& call) {
  Stages(problem, nullptr, call).run<Forward>(hierarchy_cost(problem), call);
}

void bidirectional_hierarchy_backward(const HierarchicalProblem& problem,
                                      const Gradients& gradients, Call& call) {
  Stages(problem, &gradients, call).run<Backward>(2.5 * hierarchy_cost(problem), call);
}

}  // namespace attention_grid::cpu::AG_TARGET
