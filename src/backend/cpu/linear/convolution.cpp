// A task takes a block of channels along the tokens, with the last few rows in a ring.
#include "backend/cpu/linear/chunk.h"
#include "backend/cpu/simd/math.h"
#include "core/pages.h"

namespace attention_grid::cpu::AG_TARGET::linear {
namespace {

// The most that a task takes. No result depends on these sizes, so they shrink for many workers.
constexpr int32_t kForwardChannels = 1024;
constexpr int32_t kForwardTokens = 256;

/// The backward pass sums over all tokens, so only the channels make its tasks.
constexpr int32_t kBackwardChannels = 256;

/// And the fewest tokens or channels that it takes.
constexpr int32_t kLeastShare = 32;

/// A sum over tokens moves into the total after this many, which keeps long ones exact.
constexpr int kSumTokens = 256;

/// Rows are prefetched so many tokens ahead.
constexpr int kAhead = 2;

AG_INLINE Vec sigmoid(Vec x) {
  const Vec e = Exponential()(-abs(x));
  return (x > 0 ? splat(1) : e) / (e + 1);
}

/// The rows under the taps, oldest first.
struct Ring {
  Real* rows[kMostTaps];

  AG_INLINE Ring(Tile tile, int taps) {
    for (int i = 0; i < taps; ++i) rows[i] = tile[i];
  }

  /// Makes the oldest the newest.
  AG_INLINE void turn(int taps) {
    Real* oldest = rows[0];
    for (int i = 1; i < taps; ++i) rows[i - 1] = rows[i];
    rows[taps - 1] = oldest;
  }
};

/// Prefetches a later row of a tensor, a vector's worth at a time.
struct LaterRow {
  intptr_t address;
  int64_t step;

  AG_INLINE LaterRow(const Strided& x, int64_t b, int32_t token, int32_t first)
      : address(reinterpret_cast<intptr_t>(x.data) +
                x.offset(b, 0, token + kAhead, first) * size_of(x.dtype)),
        step(x.column * size_of(x.dtype)) {}

  AG_INLINE void fetch(int channel) const { prefetch(address + channel * step); }
};

/// What both passes do with a block of channels.
class alignas(kCacheLine) Block {
 public:
  Block(Arena& arena, const ConvolutionProblem& p, int32_t most_channels)
      : p_(p),
        most_channels_(lesser(most_channels, p.channels)),
        weights_(arena.tile(p.taps + 1, most_channels_)),
        inputs_(arena.tile(p.taps, most_channels_)),
        result_(arena.rows(1, most_channels_).data) {}

 protected:
  void read(const Strided& tensor, int64_t b, int64_t row, Real* to) const {
    if (!tensor) return fill(to, width_, 0);
    const int64_t offset = tensor.offset(b, 0, row);
    load_rows({tensor, &offset, 1, width_, first_}, {to, 0});
  }

  void write(Real* from, const Strided& tensor, int64_t b, int64_t row) const {
    const int64_t offset = tensor.offset(b, 0, row);
    if (tensor) store_rows({from, 0}, {tensor, &offset, 1, width_, first_});
  }

  void choose(int32_t first) {
    if (first == first_) return;
    first_ = first;
    width_ = lesser(most_channels_, p_.channels - first);
    for (int i = 0; i < p_.taps; ++i) read(p_.weight, 0, i, weights_[i]);
    read(p_.bias, 0, 0, weights_[p_.taps]);
  }

  /// Fills all but the first row of the ring with what comes before `token`.
  void look_back(const Sequence& s, int32_t token, const Ring& ring) const {
    int row = p_.taps - 1;
    while (row > 0 && --token >= s.begin) {
      if (p_.sequences.is_visible(s.b, token)) read(p_.x, s.b, token, ring.rows[row--]);
    }
    for (int older = p_.taps - 2; row > 0; --row, --older) {
      read(p_.state, s.index, older, ring.rows[row]);
    }
  }

  /// The result before the activation.
  template <int Vectors>
  AG_INLINE static void sum(Tile weights, int taps, const Ring& ring, int c, Vec (&z)[Vectors]) {
    AG_EACH(v, Vectors) z[v] = load(weights[taps] + c + v * kLanes);
    for (int i = 0; i < taps; ++i) {
      AG_EACH(v, Vectors) {
        z[v] = fma(load(weights[i] + c + v * kLanes), load(ring.rows[i] + c + v * kLanes), z[v]);
      }
    }
  }

  const ConvolutionProblem& p_;
  int32_t most_channels_;
  int32_t first_ = -1;
  int width_ = 0;
  Tile weights_;  ///< The taps, then the bias.
  Tile inputs_;
  Real* result_;
};

class Forward : Block {
 public:
  Forward(Arena& arena, const ConvolutionProblem& p) : Block(arena, p, kForwardChannels) {}

  /// Does the tokens [begin, end) of a sequence, and with `is_last` its next state.
  void run(const Sequence& s, int32_t first, int32_t begin, int32_t end, bool is_last) {
    while (begin < end && !p_.sequences.is_visible(s.b, begin)) ++begin;
    if (begin == end && !is_last) return;
    choose(first);
    const int taps = p_.taps;
    const bool silu = p_.silu;
    const Tile weights = weights_;
    Real* const result = result_;
    Ring ring(inputs_, taps);
    look_back(s, begin, ring);
    for (int32_t t = begin; t < end; ++t) {
      if (!p_.sequences.is_visible(s.b, t)) continue;
      ring.turn(taps);
      read(p_.x, s.b, t, ring.rows[taps - 1]);
      const LaterRow later_x(p_.x, s.b, t, first);
      const LaterRow later_out(p_.out, s.b, t, first);
      for_each_strip<4>(width_, [&]<int Vectors>(int c) {
        Vec z[Vectors];
        sum(weights, taps, ring, c, z);
        AG_EACH(v, Vectors) {
          later_x.fetch(c + v * kLanes);
          later_out.fetch(c + v * kLanes);
          store(result + c + v * kLanes, silu ? z[v] * sigmoid(z[v]) : z[v]);
        }
      });
      write(result, p_.out, s.b, t);
    }
    for (int i = 1; i < taps && is_last; ++i) write(ring.rows[i], p_.next_state, s.index, i - 1);
  }
};

/// It also goes forward in time: a row's gradient is whole when the row leaves the ring.
class Backward : Block {
 public:
  Backward(Arena& arena, const ConvolutionProblem& p, const ConvolutionTensors& gradients,
           int32_t channels)
      : Block(arena, p, channels),
        g_(gradients),
        d_inputs_(arena.tile(p.taps, most_channels_)),
        recent_(arena.tile(p.taps + 1, most_channels_)),
        totals_(arena.tile(p.taps + 1, most_channels_)) {}

  void run(int32_t first) {
    choose(first);
    copy_rows(kZeros, recent_, p_.taps + 1, width_);
    copy_rows(kZeros, totals_, p_.taps + 1, width_);
    summed_ = 0;
    for (int64_t index = 0; index < p_.sequences.count(); ++index) run(p_.sequences[index]);
    add_to_totals();
    for (int i = 0; i < p_.taps; ++i) write(totals_[i], g_.weight, 0, i);
    write(totals_[p_.taps], g_.bias, 0, 0);
  }

 private:
  void run(const Sequence& s) {
    const int taps = p_.taps;
    Ring ring(inputs_, taps);
    Ring d_ring(d_inputs_, taps);
    look_back(s, s.begin, ring);
    copy_rows(kZeros, d_inputs_, taps, width_);
    int32_t oldest = s.begin - (taps - 1);  // Before the sequence come the rows of the state.
    const auto retire = [&](Real* row) {
      while (oldest >= s.begin && !p_.sequences.is_visible(s.b, oldest)) ++oldest;
      oldest < s.begin ? write(row, g_.state, s.index, oldest - s.begin + taps - 1)
                       : write(row, g_.x, s.b, oldest);
      ++oldest;
    };
    for (int32_t t = s.begin; t < s.end; ++t) {
      if (!p_.sequences.is_visible(s.b, t)) continue;
      ring.turn(taps);
      d_ring.turn(taps);
      read(p_.x, s.b, t, ring.rows[taps - 1]);
      read(g_.out, s.b, t, result_);
      spread(s.b, t, ring, d_ring);
      retire(d_ring.rows[0]);
      if (++summed_ == kSumTokens) add_to_totals();
    }
    for (int i = 1; i < taps; ++i) {
      read(g_.next_state, s.index, i - 1, result_);
      mix_rows(result_, 1, result_, 1, d_ring.rows[i], width_);
      retire(result_);
    }
  }

  /// Takes the gradient in `result_` to the rows and the taps.
  void spread(int64_t b, int32_t t, const Ring& ring, const Ring& d_ring) const {
    const int taps = p_.taps;
    const bool silu = p_.silu;
    const Tile weights = weights_;
    const Tile recent = recent_;
    const Real* upstream = result_;
    const LaterRow later[] = {{p_.x, b, t, first_}, {g_.out, b, t, first_}, {g_.x, b, t, first_}};
    for_each_strip<4>(width_, [&]<int Vectors>(int c) {
      Vec z[Vectors] = {};
      if (silu) sum(weights, taps, ring, c, z);
      Vec dz[Vectors];
      AG_EACH(v, Vectors) {
        const int at = c + v * kLanes;
        AG_EACH(i, 3) later[i].fetch(at);
        dz[v] = load(upstream + at);
        if (silu) {
          const Vec gate = sigmoid(z[v]);
          dz[v] *= gate * fma(z[v], 1 - gate, splat(1));
        }
        store(recent[taps] + at, load(recent[taps] + at) + dz[v]);
      }
      for (int i = 0; i < taps; ++i) {
        const Real* x = ring.rows[i];
        Real* dx = d_ring.rows[i];
        AG_EACH(v, Vectors) {
          const int at = c + v * kLanes;
          store(recent[i] + at, fma(dz[v], load(x + at), load(recent[i] + at)));
          store(dx + at, fma(dz[v], load(weights[i] + at), i + 1 < taps ? load(dx + at) : Vec{}));
        }
      }
    });
  }

  void add_to_totals() {
    for (int i = 0; i <= p_.taps; ++i) mix_rows(totals_[i], 1, totals_[i], 1, recent_[i], width_);
    copy_rows(kZeros, recent_, p_.taps + 1, width_);
    summed_ = 0;
  }

  const ConvolutionTensors& g_;
  Tile d_inputs_;
  Tile recent_;  ///< Like `weights_`, as are the totals.
  Tile totals_;
  int summed_ = 0;
};

int32_t share(int64_t total, int64_t tasks, int32_t most) {
  return static_cast<int32_t>(
      lesser<int64_t>(round_up<int64_t>(ceil_div(total, tasks), kLeastShare), most));
}

double cost_of(const ConvolutionProblem& p) {
  return 32.0 * static_cast<double>(p.sequences.batch) * (p.sequences.length + p.taps) * p.channels;
}

}  // namespace

void convolve(const ConvolutionProblem& p, Call& call) {
  const int64_t blocks = ceil_div(p.channels, kForwardChannels);
  const int64_t tokens = p.sequences.count() * blocks * greater(p.sequences.longest, kLeastShare);
  const int workers = call.workers_for(tokens / kLeastShare, cost_of(p));
  const int32_t run = share(tokens, greater(4 * (workers - 1), 2), kForwardTokens);
  const int64_t runs = greater(ceil_div(p.sequences.longest, run), 1);
  touch_pages(&p.out, 1, {p.sequences.batch, 1, p.sequences.length}, workers, call);
  Forward* own = make_workers<Forward>(call, workers, p);
  call.for_each(workers, p.sequences.count() * runs * blocks, [&](int worker, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    const Sequence s = p.sequences[task / runs % p.sequences.count()];
    const auto begin = static_cast<int32_t>(s.begin + task % runs * run);
    if (begin >= s.end && begin > s.begin) return;
    const int32_t end = lesser(begin + run, s.end);
    const auto first = static_cast<int32_t>(task / runs / p.sequences.count() * kForwardChannels);
    own[worker].run(s, first, begin, end, end == s.end);
  });
}

void convolve_backward(const ConvolutionProblem& p, const ConvolutionTensors& gradients,
                       Call& call) {
  const int workers = call.workers_for(ceil_div(p.channels, kLeastShare), 2 * cost_of(p));
  const int32_t channels = share(p.channels, workers, kBackwardChannels);
  touch_pages(&gradients.x, 1, {p.sequences.batch, 1, p.sequences.length}, workers, call);
  Backward* own = make_workers<Backward>(call, workers, p, gradients, channels);
  call.for_each(workers, ceil_div(p.channels, channels), [&](int worker, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    own[worker].run(static_cast<int32_t>(task * channels));
  });
}

}  // namespace attention_grid::cpu::AG_TARGET::linear
