// Linear attention token by token. A block takes one head of one sequence at a time, with its state
// in global memory, and a thread takes a value column of it.
#include <cmath>

#include "backend/backend.h"
#include "backend/cuda/common/pack.h"
#include "backend/cuda/team.h"
#include "core/reals.h"
#include "core/scratch.h"
#include "problem/linear/problem.h"

namespace attention_grid::cuda {
namespace {

/// Fewer blocks run if their states would take more than this.
constexpr int64_t kMostScratchBytes = int64_t{1} << 29;

/// What a block keeps of a token, in rows of `width` floats.
enum TokenRow : int {
  kQuery,
  kKey,
  kFactor,
  kError,
  kUpstream,
  kDValue,
  kDQuery,
  kDKey,
  kTokenRows
};

struct Job {
  LinearProblem p;
  LinearTensors g;  ///< With a gradient of q and k for each head.
  int32_t span;     ///< The tokens between two kept states.
  int32_t width;
  int64_t blocks;
  int64_t floats;  ///< Of each block.
  float* scratch;
};

/// One head of one sequence in the hands of a block. Each function ends with a barrier.
class Head {
 public:
  AG_DEVICE Head(const Job& job, const BlockTeam& team, int64_t block, int64_t task)
      : s(job.p.sequences[quotient(task, job.p.heads)]),
        job_(job),
        p_(job.p),
        team_(team),
        h_(static_cast<int32_t>(task - s.index * job.p.heads)),
        memory_(job.scratch + block * job.floats) {}

  AG_DEVICE float* state(int32_t index) const {
    return row(kTokenRows) + int64_t{index} * p_.head_dim * p_.value_dim;
  }

  AG_DEVICE void load_state(const Strided& states, float* to) const {
    each_element([&](int32_t d, int32_t c, int32_t at) {
      to[at] = states ? *states.at<float>(s.index, h_, d, c) : 0;
    });
  }

  AG_DEVICE void store_state(const float* from, const Strided& states) const {
    if (!states) return;
    each_element(
        [&](int32_t d, int32_t c, int32_t at) { *states.at<float>(s.index, h_, d, c) = from[at]; });
  }

  /// Takes a state over token t. `to` may be `from`.
  AG_DEVICE void advance(int32_t t, const float* from, float* to, const Strided& out) {
    if (!p_.sequences.is_visible(s.b, t)) {
      return each_element([&](int32_t, int32_t, int32_t at) { to[at] = from[at]; });
    }
    read_token(t, from);
    in_turns(team_, 0, p_.value_dim, [&](int32_t c) {
      const float written = beta_ * row(kError)[c];
      float sum = 0;
      AG_NO_UNROLL
      for (int32_t d = 0, at = c; d < p_.head_dim; ++d, at += p_.value_dim) {
        to[at] = fmaf(row(kKey)[d], written, from[at] * row(kFactor)[d]);
        sum = fmaf(row(kQuery)[d], to[at], sum);
      }
      if (out) store_real(out, out.offset(s.b, h_, t, c), sum * static_cast<float>(p_.scale));
    });
    team_.sync();
  }

  /// Takes the gradient of the state from after token t to before it, and writes those of the
  /// token.
  AG_DEVICE void go_back(int32_t t, const float* before, float* d_state) {
    if (!p_.sequences.is_visible(s.b, t)) return;
    const LinearTensors& g = job_.g;
    read_token(t, before);
    float d_beta = 0;
    in_turns(team_, 0, p_.value_dim, [&](int32_t c) {
      const float upstream =
          load_real<float>(g.out, g.out.offset(s.b, h_, t, c)) * static_cast<float>(p_.scale);
      float d_written = 0;
      AG_NO_UNROLL
      for (int32_t d = 0, at = c; d < p_.head_dim; ++d, at += p_.value_dim) {
        d_state[at] = fmaf(row(kQuery)[d], upstream, d_state[at]);
        d_written = fmaf(row(kKey)[d], d_state[at], d_written);
      }
      d_beta = fmaf(d_written, row(kError)[c], d_beta);
      row(kUpstream)[c] = upstream;
      row(kDValue)[c] = beta_ * d_written;
      store_real(g.v, g.v.offset(s.b, h_, t, c), beta_ * d_written);
    });
    write_sum(g.beta, t, d_beta);

    float d_decay = 0;
    in_turns(team_, 0, p_.head_dim, [&](int32_t d) {
      const float own = go_back_along(d, before + d * p_.value_dim, d_state + d * p_.value_dim);
      if (g.decay && p_.per_channel) *g.decay.at<float>(s.b, h_, t, d) = own;
      d_decay += own;
    });
    if (!p_.per_channel) write_sum(g.decay, t, d_decay);
    write_through_norm(g.q, t, row(kQuery), row(kDQuery), inverse_query_norm_);
    write_through_norm(g.k, t, row(kKey), row(kDKey), inverse_key_norm_);
    team_.sync();
  }

  const Sequence s;

 private:
  AG_DEVICE float* row(TokenRow name) const { return memory_ + name * job_.width; }

  template <class Visit>
  AG_DEVICE void each_element(const Visit& visit) const {
    in_turns(team_, 0, p_.value_dim, [&](int32_t c) {
      for (int32_t d = 0; d < p_.head_dim; ++d) visit(d, c, d * p_.value_dim + c);
    });
    team_.sync();
  }

  /// Returns the factor that normalised the row, or 1.
  AG_DEVICE float read_normalized(const Strided& x, int32_t t, float* to) const {
    float squares = 0;
    in_turns(team_, 0, p_.head_dim, [&](int32_t d) {
      to[d] = load_real<float>(x, x.offset(s.b, h_ / p_.group, t, d));
      squares = fmaf(to[d], to[d], squares);
    });
    if (!p_.normalizes) return 1;
    const float inverse = 1 / sqrtf(team_sum(team_, squares) + static_cast<float>(kNormEpsilon));
    in_turns(team_, 0, p_.head_dim, [&](int32_t d) { to[d] *= inverse; });
    return inverse;
  }

  /// The error is v, less what the delta rule recalls. A thread reads only those that it wrote.
  AG_DEVICE void read_token(int32_t t, const float* before) {
    inverse_query_norm_ = read_normalized(p_.q, t, row(kQuery));
    inverse_key_norm_ = read_normalized(p_.k, t, row(kKey));
    beta_ = p_.beta ? *p_.beta.at<float>(s.b, h_, t) : 1;
    in_turns(team_, 0, p_.head_dim, [&](int32_t d) {
      row(kFactor)[d] = p_.decay ? expf(*p_.decay.at<float>(s.b, h_, t, d)) : 1;
    });
    team_.sync();
    in_turns(team_, 0, p_.value_dim, [&](int32_t c) {
      float recalled = 0;
      AG_NO_UNROLL
      for (int32_t d = 0; d < p_.head_dim && p_.beta; ++d) {
        recalled = fmaf(row(kKey)[d] * row(kFactor)[d], before[d * p_.value_dim + c], recalled);
      }
      row(kError)[c] = load_real<float>(p_.v, p_.v.offset(s.b, h_, t, c)) - recalled;
    });
  }

  /// For row d of the state. Returns the gradient of its decay.
  AG_DEVICE float go_back_along(int32_t d, const float* before, float* d_state) const {
    const float key = row(kKey)[d];
    const float factor = row(kFactor)[d];
    float d_query = 0;
    float d_key = 0;
    float d_decay = 0;
    AG_NO_UNROLL
    for (int32_t c = 0; c < p_.value_dim; ++c) {
      const float decayed = before[c] * factor;
      const float written = beta_ * row(kError)[c];
      const float d_recalled = p_.beta ? -row(kDValue)[c] : 0;
      const float d_decayed = fmaf(key, d_recalled, d_state[c]);
      d_query = fmaf(fmaf(key, written, decayed), row(kUpstream)[c], d_query);
      d_key += fmaf(d_state[c], written, decayed * d_recalled);
      d_decay = fmaf(d_decayed, decayed, d_decay);
      d_state[c] = d_decayed * factor;
    }
    row(kDQuery)[d] = d_query;
    row(kDKey)[d] = d_key;
    return d_decay;
  }

  AG_DEVICE void write_sum(const Strided& to, int32_t t, float own) const {
    const float sum = team_sum(team_, own);
    if (to && team_.member() == 0) *to.at<float>(s.b, h_, t) = sum;
  }

  AG_DEVICE void write_through_norm(const Strided& to, int32_t t, const float* x, const float* dx,
                                    float inverse) const {
    float along = 0;
    if (p_.normalizes) {
      in_turns(team_, 0, p_.head_dim, [&](int32_t d) { along = fmaf(x[d], dx[d], along); });
      along = team_sum(team_, along);
    }
    in_turns(team_, 0, p_.head_dim, [&](int32_t d) {
      store_real(to, to.offset(s.b, h_, t, d), (dx[d] - along * x[d]) * inverse);
    });
  }

  const Job& job_;
  const LinearProblem& p_;
  BlockTeam team_;
  int32_t h_;
  float* memory_;
  float beta_ = 1;
  float inverse_query_norm_ = 1;
  float inverse_key_norm_ = 1;
};

struct Forward : Job {
  AG_DEVICE void operator()(const BlockTeam& team, int64_t block) const {
    for (int64_t task = block; task < p.sequences.count() * p.heads; task += blocks) {
      Head head(*this, team, block, task);
      float* state = head.state(0);
      head.load_state(p.state, state);
      for (int32_t t = head.s.begin; t < head.s.end; ++t) head.advance(t, state, state, p.out);
      head.store_state(state, p.next_state);
    }
  }
};

/// A block has the gradient of the state, the state before each token of a span, and the state
/// before each span.
struct Backward : Job {
  AG_DEVICE void operator()(const BlockTeam& team, int64_t block) const {
    for (int64_t task = block; task < p.sequences.count() * p.heads; task += blocks) {
      Head head(*this, team, block, task);
      const int32_t begin = head.s.begin;
      const int32_t length = head.s.end - begin;
      const int32_t spans = ceil_div(length, span);
      const auto before = [&](int32_t i) {
        return head.state(i % span == 0 ? span + i / span : i % span);
      };
      head.load_state(p.state, before(0));
      head.load_state(g.next_state, head.state(0));
      // The first round starts at the first token, and so finds the state before each span.
      for (int32_t first = (spans - 1) * span, start = 0; first >= 0; start = first -= span) {
        const int32_t last = lesser(first + span, length) - 1;
        for (int32_t i = start; i < last; ++i)
          head.advance(begin + i, before(i), before(i + 1), {});
        for (int32_t i = last; i >= first; --i) head.go_back(begin + i, before(i), head.state(0));
      }
      head.store_state(head.state(0), g.state);
    }
  }
};

template <class Pass>
void run(const LinearProblem& p, const LinearTensors& g, int32_t span, int32_t states, Call& call) {
  const int32_t width = greater(p.head_dim, p.value_dim);
  const int64_t floats = kTokenRows * width + int64_t{states} * p.head_dim * p.value_dim;
  const int64_t blocks =
      clamped<int64_t>(kMostScratchBytes / (4 * floats), 1, p.sequences.count() * p.heads);
  for_each_team(blocks, width, call,
                Pass{{p, g, span, width, blocks, floats, call.allocate<float>(blocks * floats)}});
}

void forward(const LinearProblem& p, Call& call) {
  const DeviceGuard guard(call.device());
  run<Forward>(p, {}, 1, 1, call);
}

void backward(const LinearProblem& p, const LinearTensors& gradients, Call& call) {
  const DeviceGuard guard(call.device());
  const auto span = static_cast<int32_t>(std::sqrt(p.sequences.longest)) + 1;
  const Extents each = p.tokens(p.heads, p.head_dim);
  const bool is_grouped = p.group > 1 && each.rows > 0;
  LinearTensors g = gradients;
  if (is_grouped) {
    for (Strided* x : {&g.q, &g.k}) {
      *x =
          row_major(allocate_zeros<float>(each.row_count() * each.columns, call), DType::f32, each);
    }
  }
  run<Backward>(p, g, span, 2 * span, call);
  if (!is_grouped) return;
  const Extents sums = p.tokens(p.heads / p.group, p.head_dim);
  sum_heads(g.q, p.group, gradients.q, sums, call);
  sum_heads(g.k, p.group, gradients.k, sums, call);
}

}  // namespace

template <>
LinearKernels kernels() {
  return {forward, backward};
}

}  // namespace attention_grid::cuda
