// What the forward and backward passes share. They differ in their Sources, a class with
//   read(block, tokens)    makes those tokens the rows
//   row(i)                 has `hidden`, logit(c), and terms(c, factor, exp) with x and y
//   repeats(i, channels)   true only if row i has the logits of the row before it
//   open(block, tokens), output(i), commit()   write what depends on a source alone
#pragma once

#include "backend/cpu/aft/mixer.h"

namespace attention_grid::cpu::AG_TARGET::aft {

/// The sums over the granules before each boundary between granules, and over those after it.
class Carries {
 public:
  Carries(const Tiling& tiling, Call& call);

  /// Where a granule's own sums go, before `scan`.
  AG_INLINE Sums* own(Block block, int32_t token) const { return at(after_, block, token); }
  void scan(Block block) const;

  /// For each vector of channels, the sums over the visible sources outside a window.
  void outside(Block block, Tokens window, Sums* sums) const;

  /// In their place where Tiling::shared: a row for each source's scaled terms, and one for the
  /// maximum.
  AG_INLINE Tile shared(Block block) const {
    return shared_.from(index(block) * (tiling_.p.length + 1), column(block));
  }

  /// All of these also take a slice of a block, which starts at this column of it.
  AG_INLINE int32_t column(Block block) const { return block.first % tiling_.channels; }

 private:
  AG_INLINE int64_t index(Block block) const {
    return block.first / tiling_.channels * tiling_.p.batch + block.b;
  }
  AG_INLINE Sums* at(Sums* side, Block block, int32_t token) const {
    return side + (index(block) * boundaries_ + ceil_div(token, tiling_.granule)) * vectors_ +
           column(block) / kLanes;
  }

  const Tiling& tiling_;
  int vectors_;
  int64_t boundaries_;
  Sums* before_ = nullptr;
  Sums* after_ = nullptr;
  Tile shared_{};
};

/// The weights of one pair for a vector of channels; -inf where the causal rule hides the key.
Vec weights_of(const AftProblem& p, Block block, int c, int32_t t, int32_t j);

template <class Sources>
class Gatherer {
 public:
  AG_INLINE Gatherer(Arena& arena, const Tiling& tiling, const Sources& reader)
      : far(arena.take<Sums>(tiling.width / kLanes)),
        row_max(arena.take<Real>(tiling.width)),
        tiling_(tiling),
        sources_(reader),
        base_(arena.take<Real>(2 * tiling.width)),
        factors_(arena.take<Real>(tiling.width)),
        repeats_(arena.take<bool>(tiling.most_tokens)),
        scaled_(arena.tile(tiling.shared ? 0 : tiling.most_tokens, 2 * tiling.width)),
        sums_(arena.tile(tiling.chunk, 2 * tiling.width)) {}

  /// The sums at each target, relative to `row_max`.
  template <class Mixer>
  AG_INLINE Run gather(Block block, Tokens targets, const Carries& carries, Mixer& mixer) {
    if (tiling_.shared) {
      borrow(block, carries);
    } else {
      const Tokens chunk = tiling_.chunk_with(targets.begin);
      near = {scaled_, tiling_.p.window(chunk, tiling_.backward, tiling_.granule)};
      scale(block, carries, tiling_.width);
    }
    if (tiling_.p.uniform()) return {{base_, 0}, targets};
    mixer.mix(block, near, {sums_, targets}, base_);
    return {sums_, targets};
  }

  /// The window's sources, for a target that is taken exactly.
  AG_INLINE const Sources& window(Block block) {
    if (!has_read_) sources_.read(block, near.tokens);
    has_read_ = true;
    return sources_;
  }

  /// The sums of one granule, for the carries.
  void summarise(Block block, Tokens granule, const Carries& carries) {
    const int width = tiling_.width;
    Real* const total = base_;
    sources_.read(block, granule);
    sources_.open(block, granule);
    fill(row_max, block.channels, kLowest);
    fill(total, 2 * width, 0);
    raise_row_max(block.channels, granule.count());
    for (int i = 0; i < granule.count(); ++i) {
      if (sources_.row(i).hidden) continue;
      const auto output = sources_.output(i);
      scale_row(
          i, block.channels,
          [=](int c, auto terms) AG_FLAT {
            terms.x += load(total + c);
            terms.y += load(total + width + c);
            return terms;
          },
          [=](int c, const auto& terms) AG_FLAT {
            store(total + c, terms.x);
            store(total + width + c, terms.y);
            output(c, terms);
          });
    }
    sources_.commit();
    Sums* const sums = carries.own(block, granule.begin);
    for (int c = 0; c < block.channels; c += kLanes) {
      sums[c / kLanes] = {load(row_max + c), load(total + c), load(total + width + c)};
    }
  }

  /// Scales the terms that all tasks share, for a slice of at most `most` channels of a block.
  void share(Block slice, int32_t most, const Carries& carries) {
    const int columns = lesser(most, tiling_.width - carries.column(slice));
    near = {carries.shared(slice), {0, tiling_.p.length}};
    scale(slice, carries, columns);
    __builtin_memcpy(near[tiling_.p.length], row_max, columns * sizeof(Real));
  }

  Run near{};  ///< The window's terms times exp(logit - row_max).
  Sums* far;   ///< Over the sources outside the window.
  Real* row_max;

 private:
  void raise_row_max(int channels, int rows) {
    Real* const highest = row_max;
    for (int i = 0; i < rows; ++i) {
      const auto row = sources_.row(i);
      repeats_[i] = i > 0 && sources_.repeats(i, channels);
      if (row.hidden || repeats_[i]) continue;
      for (int c = 0; c < channels; c += kLanes) {
        store(highest + c, maximum(row.logit(c), load(highest + c)));
      }
    }
  }

  /// Calls `keep(c, then(c, terms))` with the terms of row i times exp(logit - row_max).
  AG_INLINE void scale_row(int i, int channels, const auto& then, const auto& keep) {
    const Exponential exp;
    const auto row = sources_.row(i);
    const Real* const highest = row_max;
    Real* const factors = factors_;
    const auto factor = [&](int c) { return exp(row.logit(c) - load(highest + c)); };
    if (Sources::kOftenRepeats && !repeats_[i]) {
      for (int c = 0; c < channels; c += kLanes) store(factors + c, factor(c));
    }
    const auto compute = [&](int c) AG_FLAT {
      return then(c, row.terms(c, Sources::kOftenRepeats ? load(factors + c) : factor(c), exp));
    };
    for_vectors(channels, compute, keep);
  }

  void borrow(Block block, const Carries& carries) {
    near = {carries.shared(block), {0, tiling_.p.length}};
    has_read_ = false;
    carries.outside(block, near.tokens, far);
    fill(base_, 2 * tiling_.width, 0);
    __builtin_memcpy(row_max, near[tiling_.p.length], tiling_.width * sizeof(Real));
  }

  /// Fills in so many columns of both halves of `near`. Without carries no source was summarised,
  /// so their outputs are written here.
  void scale(Block block, const Carries& carries, int columns) {
    const Tokens window = near.tokens;
    const bool writes = tiling_.whole;
    const int width = tiling_.width;
    const Exponential exp;
    sources_.read(block, window);
    has_read_ = true;
    if (writes) sources_.open(block, window);
    carries.outside(block, window, far);
    for (int c = 0; c < block.channels; c += kLanes) store(row_max + c, far[c / kLanes].row_max);
    raise_row_max(block.channels, window.count());

    fill(base_, 2 * width, 0);
    for (int c = 0; c < block.channels; c += kLanes) {
      const Sums& sums = far[c / kLanes];
      const Vec factor = exp(sums.row_max - load(row_max + c));
      store(base_ + c, sums.x * factor);
      store(base_ + width + c, sums.y * factor);
    }
    for (int i = 0; i < window.count(); ++i) {
      const bool hidden = sources_.row(i).hidden;
      Real* const to = near.tile[i];
      if (hidden || block.channels < columns) {
        fill(to, columns, 0);
        fill(to + width, columns, 0);
      }
      if (hidden) continue;
      const auto output = sources_.output(writes ? i : 0);
      scale_row(
          i, block.channels, [](int /*c*/, const auto& terms) AG_FLAT { return terms; },
          [=](int c, const auto& terms) AG_FLAT {
            store(to + c, terms.x);
            store(to + width + c, terms.y);
            if (writes) output(c, terms);
          });
    }
    if (writes) sources_.commit();
  }

  const Tiling& tiling_;
  Sources sources_;
  bool has_read_ = false;
  Real* base_;
  Real* factors_;
  bool* repeats_;
  Tile scaled_;
  Tile sums_;
};

/// Runs a pass. A Worker has a `gatherer`, and run(task, carries).
template <class Worker, class... Arguments>
AG_INLINE void run_pass(const Tiling& tiling, Call& call, const Arguments&... arguments) {
  Worker* workers = make_workers<Worker>(call, tiling.workers, tiling, arguments...);
  const Carries carries(tiling, call);
  const auto for_each = [&](int64_t tasks, const auto& body) {
    call.for_each(tiling.workers, tasks, [&](int worker, int64_t task) {
      [[maybe_unused]] const FlushToZero flush;
      body(workers[worker], task);
    });
  };
  // These steps go along a whole sequence, so the workers take slices of the blocks.
  const auto cuts = static_cast<int32_t>(ceil_div<int64_t>(tiling.workers, tiling.blocks));
  const int32_t most = round_up(ceil_div(tiling.width, cuts), kLeastChannels);
  const auto for_each_slice = [&](const auto& body) {
    const int32_t slices = ceil_div(tiling.width, most);
    for_each(tiling.blocks * slices, [&](Worker& own, int64_t task) {
      const Block block = tiling.block_at(task / slices);
      const auto first = static_cast<int32_t>(task % slices * most);
      body(own, Block{block.b, block.first + first, clamped(block.channels - first, 0, most)});
    });
  };
  if (tiling.shared) {
    for_each_slice([&](Worker& own, Block slice) { own.gatherer.share(slice, most, carries); });
  } else if (!tiling.whole) {
    // Neighbouring blocks follow each other closely, so that memory is read nearly in order.
    const int64_t granules = tiling.p.batch * ceil_div(tiling.p.length, tiling.granule);
    const int32_t run =
        static_cast<int32_t>(clamped<int64_t>(granules / tiling.workers / 2, 1, 4)) *
        tiling.granule;
    const int64_t runs = ceil_div(tiling.p.length, run);
    for_each(tiling.p.batch * runs, [&](Worker& own, int64_t task) {
      const auto begin = static_cast<int32_t>(task % runs * run);
      const Tokens all = {begin, lesser(begin + run, tiling.p.length)};
      for (int32_t i = all.begin; i < all.end; i += tiling.granule) {
        for (int32_t c = 0; c < tiling.p.channels; c += tiling.channels) {
          const Block block = {task / runs, c, lesser(tiling.channels, tiling.p.channels - c)};
          own.gatherer.summarise(block, all.within({i, i + tiling.granule}), carries);
        }
      }
    });
    for_each_slice([&](Worker& /*own*/, Block slice) { carries.scan(slice); });
  }
  for_each(tiling.tasks(), [&](Worker& own, int64_t task) {
    if (tiling.targets_of(task).count() > 0) own.run(task, carries);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
