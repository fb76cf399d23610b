// What the forward and backward passes share. They differ in their Sources, a class with
//   read(block, tokens)             makes those tokens the rows
//   row(i)                          has `hidden`, logit(c) and terms(c, exp)
//   summarise(block, tokens, add)   calls add(row, c, terms) throughout; once for each token
#pragma once

#include "cpu/aft/mixer.h"

namespace attention_grid::cpu::AG_TARGET::aft {

struct Terms {
  Vec x;
  Vec y;
};

/// The sums over the granules before each boundary between granules, and over those after it.
class Carries {
 public:
  Carries(const Tiling& tiling, Call& call);

  /// Where a granule's own sums go, before `scan`.
  AG_INLINE Sums* own(Block block, int32_t token) const { return at(after_, block, token); }
  void scan(Block block) const;

  /// For each vector of channels, the sums over the visible sources outside a window.
  void outside(Block block, Tokens window, Sums* sums) const;

 private:
  AG_INLINE Sums* at(Sums* side, Block block, int32_t token) const {
    const int64_t index = block.first / tiling_.channels * tiling_.p.batch + block.b;
    return side + (index * boundaries_ + ceil_div(token, tiling_.granule)) * vectors_;
  }

  const Tiling& tiling_;
  int vectors_;
  int64_t boundaries_;
  Sums* before_;
  Sums* after_;
};

/// The weights of one pair for a vector of channels; -inf where the causal rule hides the key.
Vec weights_of(const AftProblem& p, Block block, int c, int32_t t, int32_t j);

template <class Sources>
class Gatherer {
 public:
  AG_INLINE Gatherer(Arena& arena, const Tiling& tiling, const Sources& reader)
      : sources(reader),
        far(arena.take<Sums>(tiling.width / kLanes)),
        top(arena.take<Real>(tiling.width)),
        tiling_(tiling),
        base_(arena.take<Real>(2 * tiling.width)),
        scaled_(arena.tile(tiling.most_tokens, 2 * tiling.width)),
        sums_(arena.tile(tiling.chunk, 2 * tiling.width)) {}

  /// Fills in `carries`. `gatherer(worker)` is a worker's own.
  AG_INLINE static void carry(const Tiling& tiling, const Carries& carries, Call& call, int workers,
                              const auto& gatherer) {
    // Neighbouring blocks follow each other closely, so that memory is read nearly in order.
    const int32_t run = 4 * tiling.granule;
    const int64_t runs = ceil_div(tiling.p.length, run);
    call.for_each(workers, tiling.p.batch * runs, [&](int worker, int64_t task) {
      [[maybe_unused]] const FlushToZero flush;
      const auto begin = static_cast<int32_t>(task % runs * run);
      const Tokens all = {begin, lesser(begin + run, tiling.p.length)};
      for (int32_t i = all.begin; i < all.end; i += tiling.granule) {
        for (int32_t c = 0; c < tiling.p.channels; c += tiling.channels) {
          const Block block = {task / runs, c, lesser(tiling.channels, tiling.p.channels - c)};
          gatherer(worker).summarise(block, all.within({i, i + tiling.granule}), carries);
        }
      }
    });
    call.for_each(workers, tiling.blocks,
                  [&](int /*worker*/, int64_t i) { carries.scan(tiling.block_at(i)); });
  }

  /// The sums at each target, relative to `top`.
  template <class Mixer>
  AG_INLINE Run gather(Block block, Tokens targets, const Carries& carries, Mixer& mixer) {
    scale(block, tiling_.p.window(targets, tiling_.backward, tiling_.granule), carries);
    if (tiling_.p.uniform()) return {{base_, 0}, targets};
    mixer.mix(block, near, {sums_, targets}, base_);
    return {sums_, targets};
  }

  Sources sources;
  Run near{};  ///< The window's terms times exp(logit - top).
  Sums* far;   ///< Over the sources outside the window.
  Real* top;

 private:
  void raise_top(int channels, int rows) {
    Real* const highest = top;
    for (int i = 0; i < rows; ++i) {
      const auto row = sources.row(i);
      if (row.hidden) continue;
      for (int c = 0; c < channels; c += kLanes) {
        store(highest + c, maximum(row.logit(c), load(highest + c)));
      }
    }
  }

  void summarise(Block block, Tokens granule, const Carries& carries) {
    sources.read(block, granule);
    fill(top, block.channels, kLowest);
    raise_top(block.channels, granule.count());
    const Exponential exp;
    const Real* const highest = top;
    Sums* const sums = carries.own(block, granule.begin);
    for (int c = 0; c < block.channels; c += kLanes) {
      sums[c / kLanes] = {load(highest + c), Vec{}, Vec{}};
    }
    sources.summarise(block, granule, [&](const auto& row, int c, Terms terms) {
      const Vec factor = exp(row.logit(c) - load(highest + c));
      Sums& to = sums[static_cast<unsigned>(c) / kLanes];
      to.x = fma(factor, terms.x, to.x);
      to.y = fma(factor, terms.y, to.y);
    });
  }

  void scale(Block block, Tokens window, const Carries& carries) {
    const int width = tiling_.width;
    const Exponential exp;
    const Real* const highest = top;
    near = {scaled_, window};
    sources.read(block, window);
    carries.outside(block, window, far);
    for (int c = 0; c < block.channels; c += kLanes) store(top + c, far[c / kLanes].top);
    raise_top(block.channels, window.count());

    fill(base_, 2 * width, 0);
    for (int c = 0; c < block.channels; c += kLanes) {
      const Sums& sums = far[c / kLanes];
      const Vec factor = exp(sums.top - load(highest + c));
      store(base_ + c, sums.x * factor);
      store(base_ + width + c, sums.y * factor);
    }
    for (int i = 0; i < window.count(); ++i) {
      const auto row = sources.row(i);
      Real* const to = scaled_[i];
      if (row.hidden || block.channels < width) fill(to, 2 * width, 0);
      if (row.hidden) continue;
      for (int c = 0; c < block.channels; c += kLanes) {
        const Vec factor = exp(row.logit(c) - load(highest + c));
        const Terms terms = row.terms(c, exp);
        store(to + c, terms.x * factor);
        store(to + width + c, terms.y * factor);
      }
    }
  }

  const Tiling& tiling_;
  Real* base_;
  Tile scaled_;
  Tile sums_;
};

/// Runs a pass. A Worker has a `gatherer`, and run(task, carries).
template <class Worker, class... Arguments>
AG_INLINE void run_pass(const Tiling& tiling, Call& call, const Arguments&... arguments) {
  const int count = call.workers_for(tiling.tasks(), tiling.cost);
  Worker* workers = make_workers<Worker>(call, count, tiling, arguments...);
  const Carries carries(tiling, call);
  decltype(workers->gatherer)::carry(
      tiling, carries, call, count, [&](int worker) -> auto& { return workers[worker].gatherer; });
  call.for_each(count, tiling.tasks(), [&](int worker, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    workers[worker].run(task, carries);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
