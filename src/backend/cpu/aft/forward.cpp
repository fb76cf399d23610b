#include "backend/cpu/aft/entry.h"
#include "backend/cpu/aft/gather.h"
#include "core/pages.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

class Keys {
 public:
  static constexpr bool kOftenRepeats = false;

  struct Row {
    bool hidden;
    const Real* k;
    const Real* v;

    AG_INLINE Vec logit(int c) const { return load(k + c); }
    AG_INLINE Terms terms(int c, Vec factor, const Exponential& /*exp*/) const {
      return {load(v + c) * factor, factor};
    }
  };

  Keys(Arena& arena, const Tiling& tiling)
      : p_(tiling.p), k_(arena, tiling, p_.k, p_.head_dim), v_(arena, tiling, p_.v) {}

  void read(Block block, Tokens tokens) {
    b_ = block.b;
    first_ = tokens.begin;
    k_.read(block, tokens);
    v_.read(block, tokens);
  }

  AG_INLINE Row row(int i) const { return {p_.hides(b_, first_ + i), k_.tile[i], v_.tile[i]}; }

  AG_INLINE static bool repeats(int /*i*/, int /*channels*/) { return false; }

  AG_INLINE static void open(Block /*block*/, Tokens /*tokens*/) {}
  AG_INLINE static auto output(int /*i*/) {
    return [](int /*c*/, Terms /*terms*/) AG_FLAT {};
  }
  AG_INLINE static void commit() {}

 private:
  const AftProblem& p_;
  Port k_;
  Port v_;
  int64_t b_ = 0;
  int32_t first_ = 0;
};

/// False where the factored sums have lost terms, or hold a NaN that may be a hidden key's.
AG_INLINE Ints is_trusted(const Sums& sums) {
  return is_finite(sums.x + sums.y) & ((sums.y >= kLeastSum) | (sums.row_max == kLowest));
}

template <class Mixer>
class Worker {
 public:
  Worker(Arena& arena, const Tiling& tiling)
      : gatherer(arena, tiling, Keys(arena, tiling)),
        tiling_(tiling),
        mixer_(arena, tiling),
        q_(arena, tiling, tiling.p.q),
        out_(arena, tiling, tiling.p.out),
        row_max_(arena, tiling, tiling.p.row_max),
        scale_(arena, tiling, tiling.p.scale) {}

  void run(int64_t task, const Carries& carries) {
    const Tokens targets = tiling_.targets_of(task);
    tiling_.for_blocks(task, [&](Block block) {
      finish(block, gatherer.gather(block, targets, carries, mixer_));
    });
  }

  Gatherer<Keys> gatherer;

 private:
  void finish(Block block, Run sums) {
    const AftProblem& p = tiling_.p;
    const Tokens targets = sums.tokens;
    const Tokens stats = targets.within({0, !p.row_max ? 0 : (p.uniform() ? 1 : p.length)});
    q_.read(block, targets);
    out_.open(block, targets);
    if (stats.count() > 0) {
      row_max_.open(block, stats);
      scale_.open(block, stats);
    }
    const Exponential exp;
    const int width = tiling_.width;
    const Real* const highest = gatherer.row_max;
    for (int i = 0; i < targets.count(); ++i) {
      const bool kept = i < stats.count();
      const Real* const from = sums.tile[i];
      const Real* const q = q_.tile[i];
      Real* const out = out_.tile[i];
      Real* const row_max = kept ? row_max_.tile[i] : nullptr;
      Real* const scale = kept ? scale_.tile[i] : nullptr;
      const auto factored = [=](int c) AG_FLAT {
        return Sums{load(highest + c), load(from + c), load(from + width + c)};
      };
      const auto write = [=](int c, const AftOutput<Vec>& output) AG_FLAT {
        store(out + c, output.out);
        if (!kept) return;
        store(row_max + c, output.row_max);
        store(scale + c, output.scale);
      };

      Ints trusted = ~Ints{};
      const auto compute = [&](int c) AG_FLAT {
        trusted &= is_trusted(factored(c));
        return aft_output(load(q + c), factored(c), exp);
      };
      for_vectors(block.channels, compute, write);
      if (!any(~trusted)) continue;
      for (int c = 0; c < block.channels; c += kLanes) {
        if (!any(~is_trusted(factored(c)))) continue;
        write(c, aft_output(load(q + c), exact(block, c, targets.begin + i), exp));
      }
    }
    out_.commit();
    if (stats.count() > 0) {
      row_max_.commit();
      scale_.commit();
    }
  }

  /// With an exponential for each pair, and a maximum over the keys that this query sees.
  __attribute__((noinline)) Sums exact(Block block, int c, int32_t t) {
    const AftProblem& p = tiling_.p;
    const Exponential exp;
    const Tokens window = gatherer.near.tokens;
    const Keys& keys = gatherer.window(block);
    Sums sums = gatherer.far[c / kLanes];
    for (int32_t j = window.begin; j < lesser(window.end, p.causal ? t + 1 : p.length); ++j) {
      const Keys::Row key = keys.row(j - window.begin);
      if (key.hidden) continue;
      const Vec w = weights_of(p, block, c, t, j);
      const Ints hidden = w == -kInfinity;
      sums.add({hidden ? w : key.logit(c) + w, hidden ? Vec{} : load(key.v + c), splat(1)}, exp);
    }
    return sums;
  }

  const Tiling& tiling_;
  Mixer mixer_;
  Port q_;
  Port out_;
  Port row_max_;
  Port scale_;
};

}  // namespace

void forward(const AftProblem& p, Call& call) {
  const Tiling tiling(p, false, call);
  const Strided outputs[] = {p.out, p.row_max, p.scale};
  touch_pages(outputs, 3, {p.batch, 1, p.length}, tiling.workers, call);
  if (p.form == AftForm::kernel) return run_pass<Worker<KernelMixer>>(tiling, call);
  run_pass<Worker<BandMixer>>(tiling, call);
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
