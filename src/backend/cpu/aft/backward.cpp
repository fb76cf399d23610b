// The keys are the targets here, and the queries the sources: see problem/aft/formulas.h.
#include "backend/cpu/aft/entry.h"
#include "backend/cpu/aft/gather.h"
#include "backend/cpu/aft/slabs.h"
#include "core/pages.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

class Queries {
 public:
  /// The forward pass gives a whole chunk one maximum, unless it had to take a query exactly.
  static constexpr bool kOftenRepeats = true;

  struct Row {
    static constexpr bool hidden = false;
    const Real* q;
    const Real* out;
    const Real* grad;
    const Real* row_max;
    const Real* scale;

    AG_INLINE Vec logit(int c) const { return -load(row_max + c); }
    AG_INLINE AftQueryTerms<Vec> terms(int c, Vec factor, const Exponential& exp) const {
      const AftQueryTerms<Vec> all =
          aft_query_terms(load(q + c), load(out + c), load(grad + c), load(scale + c), exp);
      return {all.x * factor, all.y * factor, all.dq};
    }
  };

  Queries(Arena& arena, const Tiling& tiling, const AftResults& gradients)
      : q_(arena, tiling, tiling.p.q),
        out_(arena, tiling, tiling.p.out),
        grad_(arena, tiling, gradients.out),
        row_max_(arena, tiling, tiling.p.row_max),
        scale_(arena, tiling, tiling.p.scale),
        dq_(arena, tiling, gradients.q) {}

  void read(Block block, Tokens tokens) {
    q_.read(block, tokens);
    out_.read(block, tokens);
    grad_.read(block, tokens);
    row_max_.read(block, tokens);
    scale_.read(block, tokens);
  }

  AG_INLINE Row row(int i) const {
    return {q_.tile[i], out_.tile[i], grad_.tile[i], row_max_.tile[i], scale_.tile[i]};
  }

  AG_INLINE bool repeats(int i, int channels) const {
    const Tile row_max = row_max_.tile;
    Ints differs = {};
    for (int c = 0; c < channels; c += kLanes)
      differs |= load(row_max[i] + c) != load(row_max[i - 1] + c);
    return !any(differs);
  }

  AG_INLINE void open(Block block, Tokens tokens) { dq_.open(block, tokens); }
  AG_INLINE auto output(int i) const {
    return [dq = dq_.tile[i]](int c, const AftQueryTerms<Vec>& terms)
               AG_FLAT { store(dq + c, terms.dq); };
  }
  AG_INLINE void commit() { dq_.commit(); }

 private:
  Port q_;
  Port out_;
  Port grad_;
  Port row_max_;
  Port scale_;
  Port dq_;
};

template <class Mixer>
class Worker {
 public:
  Worker(Arena& arena, const Tiling& tiling, const AftResults& gradients, const Slabs& slabs)
      : gatherer(arena, tiling, Queries(arena, tiling, gradients)),
        tiling_(tiling),
        slabs_(slabs),
        mixer_(arena, tiling),
        k_(arena, tiling, tiling.p.k, tiling.p.head_dim),
        v_(arena, tiling, tiling.p.v),
        dk_(arena, tiling, gradients.k, tiling.p.head_dim),
        dv_(arena, tiling, gradients.v) {}

  void run(int64_t task, const Carries& carries) {
    const Tokens targets = tiling_.targets_of(task);
    slab_ = slabs_.of(task);
    int32_t first = -1;
    tiling_.for_blocks(task, [&](Block block) {
      const bool other_weights = tiling_.p.form == AftForm::kernel && block.first != first;
      if (slab_ && first >= 0 && other_weights) mixer_.flush(slab_);
      first = block.first;
      const Run sums = gatherer.gather(block, targets, carries, mixer_);
      finish(block, sums);
      if (slab_) mixer_.correlate(block, gatherer.near, sums);
    });
    if (slab_) mixer_.flush(slab_);
  }

  Gatherer<Queries> gatherer;

 private:
  struct Key {
    Vec dk;
    Vec dv;
    Terms factors;
  };

  /// Writes dk and dv. For the gradient of the weights, it leaves in place of a key's sums the
  /// factors of x and y in each of its pairs.
  void finish(Block block, Run sums) {
    const Tokens targets = sums.tokens;
    k_.read(block, targets);
    v_.read(block, targets);
    dk_.open(block, targets);
    dv_.open(block, targets);
    const Exponential exp;
    const int width = tiling_.width;
    const bool correlates = static_cast<bool>(slab_);
    const Real* const row_max = gatherer.row_max;
    Ints trusted = ~Ints{};
    for (int i = 0; i < targets.count(); ++i) {
      const Real* const k = k_.tile[i];
      const Real* const v = v_.tile[i];
      Real* const dk = dk_.tile[i];
      Real* const dv = dv_.tile[i];
      Real* const row = sums.tile[i];
      if (tiling_.p.hides(block.b, targets.begin + i)) {
        fill(dk, block.channels, 0);
        fill(dv, block.channels, 0);
        if (correlates) fill(row, 2 * width, 0);
        continue;
      }
      const auto compute = [&](int c) AG_FLAT {
        const Vec rise = load(k + c) + load(row_max + c);
        const Vec factor = rise > kMostRise ? splat(kInfinity) : exp(rise);
        const Vec value = load(v + c);
        const Vec x = load(row + c);
        return Key{
            factor * fma(value, x, -load(row + width + c)), factor * x, {factor * value, -factor}};
      };
      for_vectors(block.channels, compute, [&](int c, const Key& key) AG_FLAT {
        trusted &= is_finite(key.dk);
        store(dk + c, key.dk);
        store(dv + c, key.dv);
        if (!correlates) return;
        store(row + c, key.factors.x);
        store(row + width + c, key.factors.y);
      });
    }
    if (any(~trusted)) repair(block, sums);
    dk_.commit();
    dv_.commit();
  }

  __attribute__((noinline)) void repair(Block block, Run sums) {
    for (int i = 0; i < sums.tokens.count(); ++i) {
      for (int c = 0; c < block.channels; c += kLanes) {
        if (!any(~is_finite(load(dk_.tile[i] + c)))) continue;
        exact(block, c, i, sums.tokens.begin + i);
        if (!slab_) continue;
        store(sums.tile[i] + c, Vec{});
        store(sums.tile[i] + tiling_.width + c, Vec{});
      }
    }
  }

  /// With an exponential for each pair of key `j`, which is row `i`.
  void exact(Block block, int c, int i, int32_t j) {
    const AftProblem& p = tiling_.p;
    const Exponential exp;
    const Tokens window = gatherer.near.tokens;
    const Queries& queries = gatherer.window(block);
    const Vec k = load(k_.tile[i] + c);
    const Vec v = load(v_.tile[i] + c);
    Vec dk = {};
    Vec dv = {};
    const auto add = [&](Ints hidden, Vec logit, Vec x, Vec y) {
      const Vec share = exp(logit);
      const Vec pair = hidden ? Vec{} : share * fma(v, x, -y);
      dv += hidden ? Vec{} : share * x;
      dk += pair;
      return pair;
    };
    const Sums& far = gatherer.far[c / kLanes];
    add((far.x == 0) & (far.y == 0), k + far.row_max, far.x, far.y);
    for (int32_t t = greater(window.begin, p.causal ? j : 0); t < window.end; ++t) {
      const Queries::Row query = queries.row(t - window.begin);
      const AftQueryTerms<Vec> terms = query.terms(c, splat(1), exp);
      const Vec w = weights_of(p, block, c, t, j);
      const Vec pair = add((w == -kInfinity) | (load(query.scale + c) == 0),
                           (k + w) + query.logit(c), terms.x, terms.y);
      if (slab_) add_to_slab(block, c, p.place(t, j), pair);
    }
    store(dk_.tile[i] + c, dk);
    store(dv_.tile[i] + c, dv);
  }

  void add_to_slab(Block block, int c, AftPlace place, Vec pair) const {
    if (!place.near) return;
    Real* first = slab_.at<Real>(block.b, 0, place.row, place.column);
    if (tiling_.p.form != AftForm::kernel) {
      *first += sum_lanes(pair);
      return;
    }
    for (int lane = 0; lane < lesser(kLanes, block.channels - c); ++lane) {
      first[(block.first + c + lane) / tiling_.p.head_dim * slab_.head] += pair[lane];
    }
  }

  const Tiling& tiling_;
  const Slabs& slabs_;
  Strided slab_;
  Mixer mixer_;
  Port k_;
  Port v_;
  Port dk_;
  Port dv_;
};

}  // namespace

void backward(const AftProblem& p, const AftResults& gradients, Call& call) {
  const Tiling tiling(p, true, call);
  const Strided outputs[] = {gradients.q, gradients.k, gradients.v};
  touch_pages(outputs, 3, {p.batch, 1, p.length}, tiling.workers, call);
  const Slabs slabs(tiling, gradients.weights, call);
  if (p.form == AftForm::kernel) {
    run_pass<Worker<KernelMixer>>(tiling, call, gradients, slabs);
  } else {
    run_pass<Worker<BandMixer>>(tiling, call, gradients, slabs);
  }
  slabs.reduce(call);
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
