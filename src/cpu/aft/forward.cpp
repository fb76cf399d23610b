#include "cpu/aft/entry.h"
#include "cpu/aft/gather.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

class Keys {
 public:
  struct Row {
    bool hidden;
    const Real* k;
    const Real* v;

    AG_INLINE Vec logit(int c) const { return load(k + c); }
    AG_INLINE Terms terms(int c, const Exponential& /*exp*/) const {
      return {load(v + c), splat(1)};
    }
  };

  Keys(Arena& arena, const Tiling& tiling)
      : p_(tiling.p), k_(arena, tiling, p_.k, p_.head_width), v_(arena, tiling, p_.v) {}

  void read(Block block, Tokens tokens) {
    b_ = block.b;
    first_ = tokens.begin;
    k_.read(block, tokens);
    v_.read(block, tokens);
  }

  AG_INLINE Row row(int i) const { return {p_.hides(b_, first_ + i), k_.tile[i], v_.tile[i]}; }

  AG_INLINE void summarise(Block block, Tokens tokens, const auto& add) const {
    const Exponential exp;
    for (int i = 0; i < tokens.count(); ++i) {
      const Row key = row(i);
      if (key.hidden) continue;
      for (int c = 0; c < block.channels; c += kLanes) add(key, c, key.terms(c, exp));
    }
  }

 private:
  const AftProblem& p_;
  Port k_;
  Port v_;
  int64_t b_ = 0;
  int32_t first_ = 0;
};

/// False where the factored sums have lost terms, or hold a NaN that may be a hidden key's.
AG_INLINE Ints is_trusted(const Sums& sums) {
  return is_finite(sums.x + sums.y) & ((sums.y >= kLeastSum) | (sums.top == kLowest));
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
        top_(arena, tiling, tiling.p.top),
        sum_(arena, tiling, tiling.p.sum) {}

  void run(int64_t task, const Carries& carries) {
    const Tokens targets = tiling_.targets_of(task);
    tiling_.for_blocks(task, [&](Block block) {
      finish(block, gatherer.gather(block, targets, carries, mixer_));
    });
  }

  Gatherer<Keys> gatherer;

 private:
  /// Where one query's results go.
  struct Outputs {
    const Real* q;
    Real* out;
    Real* top;
    Real* sum;

    AG_INLINE void write(int c, const Sums& sums, const Exponential& exp) const {
      store(out + c, aft_output(load(q + c), sums.x, sums.y, exp));
      if (top == nullptr) return;
      store(top + c, aft_stored_top(sums.top, sums.y));
      store(sum + c, sums.y);
    }
  };

  void finish(Block block, Run sums) {
    const AftProblem& p = tiling_.p;
    const Tokens targets = sums.tokens;
    const Tokens stats = targets.within({0, !p.top ? 0 : (p.uniform() ? 1 : p.length)});
    q_.read(block, targets);
    out_.open(block, targets);
    if (stats.count() > 0) {
      top_.open(block, stats);
      sum_.open(block, stats);
    }
    const Exponential exp;
    const int width = tiling_.width;
    const Real* const top = gatherer.top;
    const auto for_each = [&](const auto& body) {
      for (int i = 0; i < targets.count(); ++i) {
        const bool kept = i < stats.count();
        const Outputs outputs = {q_.tile[i], out_.tile[i], kept ? top_.tile[i] : nullptr,
                                 kept ? sum_.tile[i] : nullptr};
        const Real* from = sums.tile[i];
        for (int c = 0; c < block.channels; c += kLanes) {
          body(outputs, i, c, Sums{load(top + c), load(from + c), load(from + width + c)});
        }
      }
    };

    Ints trusted = ~Ints{};
    for_each([&](const Outputs& outputs, int /*i*/, int c, const Sums& factored) {
      trusted &= is_trusted(factored);
      outputs.write(c, factored, exp);
    });
    if (any(~trusted)) {
      for_each([&](const Outputs& outputs, int i, int c, const Sums& factored) {
        if (any(~is_trusted(factored))) outputs.write(c, exact(block, c, targets.begin + i), exp);
      });
    }
    out_.commit();
    if (stats.count() > 0) {
      top_.commit();
      sum_.commit();
    }
  }

  /// With an exponential for each pair, and a maximum over the keys that this query sees.
  __attribute__((noinline)) Sums exact(Block block, int c, int32_t t) const {
    const AftProblem& p = tiling_.p;
    const Exponential exp;
    const Tokens window = gatherer.near.tokens;
    Sums sums = gatherer.far[c / kLanes];
    for (int32_t j = window.begin; j < lesser(window.end, p.causal ? t + 1 : p.length); ++j) {
      const Keys::Row key = gatherer.sources.row(j - window.begin);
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
  Port top_;
  Port sum_;
};

}  // namespace

void forward(const AftProblem& p, Call& call) {
  const Tiling tiling(p, false);
  if (p.form == AftForm::kernel) return run_pass<Worker<KernelMixer>>(tiling, call);
  run_pass<Worker<BandMixer>>(tiling, call);
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
