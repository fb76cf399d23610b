// Scores the past landmarks of each query, and keeps the best.
#include "backend/cpu/attention/panel.h"
#include "backend/cpu/landmark/entry.h"
#include "backend/cpu/tile/scratch.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

class Chooser {
 public:
  Chooser(Arena& arena, const LandmarkProblem& problem, const Choices& choices)
      : p_(problem),
        choices_(choices),
        rows_(arena.tile(greater(kPanel, kBlock), problem.head_dim)),
        queries_(arena.panel(problem.head_dim)),
        scores_(arena.panel(kBlock)) {}

  void run(const HeadGroup& head_group, int64_t first_member) {
    assign_panels(p_, head_group, first_member, 1, &panel_);
    int64_t offsets[kPanel > kBlock ? kPanel : kBlock];
    panel_.offsets(p_.q, offsets);
    load_rows({p_.q, offsets, panel_.lanes, p_.head_dim}, rows_);
    transpose(pair_columns(rows_, rows_, panel_.lanes, p_.head_dim), queries_, panel_.lanes,
              ceil_div(p_.head_dim, kPair));
    clear_choices();

    const BlockList list = p_.blocks(head_group.b);
    const int32_t past = list.block_of(panel_.reach.near.end);
    for (int32_t first = 0; first < past; first += kBlock) {
      const int count = lesser(kBlock, past - first);
      for (int i = 0; i < count; ++i) {
        const int32_t row = p_.plan.key_row(head_group.b, 0, list.landmark(first + i));
        offsets[i] = p_.kv.k.offset(head_group.b, head_group.kv_head, row);
      }
      load_rows({p_.kv.k, offsets, count, p_.head_dim}, rows_);
      multiply(by_rows(pair_columns(rows_, rows_, count, p_.head_dim)), queries_, scores_,
               {count, panel_.lanes, p_.head_dim});
      for (int i = 0; i < count; ++i) {
        const Span tokens = list.tokens(first + i);
        if (!tokens.empty()) consider(first + i, tokens.end, scores_[i]);
      }
    }
  }

 private:
  int64_t list_of(int lane) const {
    const int64_t head = panel_.head_group.b * p_.heads + panel_.head[lane];
    return (head * p_.plan.queries + panel_.row[lane]) * choices_.top_k;
  }

  Real* logits_of(int lane) const { return static_cast<Real*>(choices_.logits) + list_of(lane); }

  void clear_choices() {
    fill(lowest_, kPanel, -kInfinity);
    for (int lane = 0; lane < panel_.count; ++lane) {
      for (int32_t i = 0; i < choices_.top_k; ++i) {
        choices_.blocks[list_of(lane) + i] = Choices::kNoBlock;
        logits_of(lane)[i] = -kInfinity;
      }
    }
  }

  void consider(int32_t block, Int landmark, const Real* products) {
    const auto scale = static_cast<Real>(p_.mods.scale);
    for (int first = 0; first < panel_.lanes; first += kLanes) {
      const Vec logits = load(products + first) * scale;
      const Ints enters =
          ~(logits <= load(lowest_ + first)) & (load<Ints>(panel_.near_end + first) > landmark);
      uint32_t lanes = 0;
      for (int i = 0; i < kLanes; ++i) lanes |= static_cast<uint32_t>(enters[i]) & (1U << i);
      for (; lanes != 0; lanes &= lanes - 1) {
        const int lane = first + __builtin_ctz(lanes);
        if (lane >= panel_.count) break;
        offer(block, products[lane] * scale, choices_.blocks + list_of(lane), logits_of(lane),
              choices_.top_k);
        lowest_[lane] = logits_of(lane)[choices_.top_k - 1];
      }
    }
  }

  const LandmarkProblem& p_;
  const Choices& choices_;
  Tile rows_;
  Tile queries_;
  Tile scores_;
  Panel panel_ = {};
  alignas(64) Real lowest_[kPanel] = {};
};

}  // namespace

void choose_blocks(const LandmarkProblem& problem, const Choices& choices, Call& call) {
  const HeadGroups head_groups(problem);
  const auto panels = ceil_div<int64_t>(head_groups.members, kPanel);
  const int64_t tasks = head_groups.count * panels;
  const double cost = static_cast<double>(tasks) * kPanel * (problem.blocks(0).closed + 16) *
                      (problem.head_dim + 16);
  const Call::Scope scope(call);
  const int workers = call.workers_for(tasks, cost);
  auto* team = make_workers<Chooser>(call, workers, problem, choices);
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    team[worker].run(head_groups[task / panels], (panels - 1 - task % panels) * kPanel);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
