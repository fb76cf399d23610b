// Routing for one policy: chunks of tokens are sorted side by side, and a team for each sequence
// then takes its chunks in one after another.
#pragma once

#include "core/call.h"
#include "core/policy.h"
#include "problem/routing/leaders.h"

namespace attention_grid::routing {

struct Walk {
  Routing r;
  int32_t* origins;
  Sorted sorted;
  int32_t* storage;

  AG_INLINE int32_t capacity() const { return lesser(r.take, r.length); }
  AG_INLINE int32_t steps() const { return r.chunks() + r.choices; }

  AG_INLINE int32_t run_of(int64_t b, int32_t query) const {
    return r.run == 0 ? 0 : greater(query + r.length - r.queries - origins[b], 0) / r.run;
  }

  /// Calls `dropped(step, token)`, and after each step `chosen(step, choice, leaders)`, where
  /// `choice` is negative for runs before the first that is asked for. Returns the number of steps.
  template <class Team, class Dropped, class Chosen>
  AG_INLINE int32_t operator()(const Team& team, int64_t b, const Dropped& dropped,
                               const Chosen& chosen) const {
    Leaders<Team> leaders(team, r, b, storage + b * 2 * capacity(), capacity());
    const int32_t first = run_of(b, 0);
    for (int32_t step = 0; step < first + r.choices; ++step) {
      const int32_t chunk = r.run == 0 ? step : step - 1;
      if (chunk >= 0 && chunk < r.chunks()) {
        const int64_t row = b * r.chunks() + chunk;
        leaders.take_in(origins[b] + chunk * r.chunk(), sorted.columns + row * r.chunk(),
                        sorted.summaries[row].first_tier_end,
                        [&](int32_t token) { dropped(step, token); });
      }
      chosen(step, step - first, leaders);
    }
    return first + r.choices;
  }
};

/// Highest first. A NaN counts as highest, so that it reaches the weights.
struct ScoreKey {
  Walk walk;

  AG_INLINE SortKey operator()(int64_t row, int32_t column) const {
    const Routing& r = walk.r;
    const int64_t b = row / r.chunks();
    const int64_t token = walk.origins[b] + row % r.chunks() * r.chunk() + column;
    if (token >= r.length || (r.mask && !r.mask.flag(b, 0, 0, token))) return {kTiers - 1, 0};
    const double score = score_of(r, b, static_cast<int32_t>(token));
    if (score == -INFINITY) return {kTiers - 1, 0};
    const double size = std::abs(score);
    int64_t bits = bits_of_float(static_cast<float>(size));
    if (r.scores.dtype == DType::f64) memcpy(&bits, &size, sizeof bits);
    return {0, score < 0 ? bits : -bits};
  }
};

struct Choose {
  Walk walk;

  template <class Team>
  AG_INLINE void operator()(const Team& team, int64_t b) const {
    const Routing& r = walk.r;
    in_turns(team, 0, r.queries, [&](int32_t i) {
      *r.runs.at<int64_t>(b, 0, 0, i) = walk.run_of(b, i) - walk.run_of(b, 0);
    });
    walk(
        team, b, [](int32_t, int32_t) {},
        [&](int32_t, int32_t choice, const Leaders<Team>& leaders) {
          if (choice >= 0) write_choice(team, b, choice, leaders);
        });
  }

  template <class Team>
  AG_INLINE void write_choice(const Team& team, int64_t b, int32_t choice,
                              const Leaders<Team>& leaders) const {
    const Routing& r = walk.r;
    const auto write = [&](int32_t column, double weight) {
      store_real<double>(r.weights, r.weights.offset(b, 0, choice, column), weight);
    };
    in_turns(team, 0, r.take, [&](int32_t column) {
      write(column, 0);
      if (r.by_token) return;
      *r.indices.at<int64_t>(b, 0, choice, column) =
          column < leaders.count() ? leaders[column] : -1;
    });
    team.sync();
    const Solution solution = leaders.solve();
    in_turns(team, 0, leaders.count(), [&](int32_t rank) {
      write(r.by_token ? leaders[rank] : rank, leaders.weight(solution, rank));
    });
  }
};

// An unsaturated token's gradient is weight * (g - mean) / epsilon, where the mean of g is taken
// under the unsaturated weights. A token that has dropped out has g = 0 in all later choices, so
// their terms are summed from the last choice back, each relative to that step's rest_top().
struct Differentiate {
  struct Token {
    double sum;
    int32_t dropped_at;
  };
  struct Step {
    double top;
    double pull;
  };

  Walk walk;
  Token* all_tokens;
  Step* all_steps;

  template <class Team>
  AG_INLINE void operator()(const Team& team, int64_t b) const {
    const Routing& r = walk.r;
    Token* tokens = all_tokens + b * r.length;
    Step* steps = all_steps + b * walk.steps();
    in_turns(team, 0, r.length, [&](int32_t i) { tokens[i] = {0, -1}; });
    team.sync();
    const int32_t count = walk(
        team, b, [&](int32_t step, int32_t token) { tokens[token].dropped_at = step; },
        [&](int32_t step, int32_t choice, const Leaders<Team>& leaders) {
          const double pull = choice < 0 ? 0 : add_choice(team, b, choice, leaders, tokens);
          if (team.member() == 0) steps[step] = {leaders.rest_top(), pull};
        });
    for (int32_t step = count - 2; team.member() == 0 && step >= 0; --step) {
      steps[step].pull += steps[step + 1].pull * ratio(r, steps[step].top, steps[step + 1].top);
    }
    team.sync();
    in_turns(team, 0, r.length, [&](int32_t i) {
      double sum = tokens[i].sum;
      if (tokens[i].dropped_at >= 0) {
        const Step& step = steps[tokens[i].dropped_at];
        sum -= step.pull * ratio(r, score_of(r, b, i), step.top);
      }
      store_real<double>(r.scores_gradient, r.scores_gradient.offset(b, 0, 0, i), sum / r.epsilon);
    });
  }

  /// Adds the terms of the leaders, and returns weight * mean for the best of the rest.
  template <class Team>
  AG_INLINE double add_choice(const Team& team, int64_t b, int32_t choice,
                              const Leaders<Team>& leaders, Token* tokens) const {
    const Routing& r = walk.r;
    const Solution solution = leaders.solve();
    if (solution.mass == 0) return 0;
    const auto upstream = [&](int32_t rank) {
      return load_real<double>(r.weights,
                               r.weights.offset(b, 0, choice, r.by_token ? leaders[rank] : rank));
    };
    double own = 0;
    in_turns(team, solution.saturated, leaders.count(),
             [&](int32_t rank) { own += leaders.weight(solution, rank) * upstream(rank); });
    const double mean = team_sum(team, own) / solution.mass;
    in_turns(team, solution.saturated, leaders.count(), [&](int32_t rank) {
      tokens[leaders[rank]].sum += leaders.weight(solution, rank) * (upstream(rank) - mean);
    });
    return mean * solution.gain * ratio(r, leaders.rest_top(), solution.reference);
  }
};

template <class Policy>
void route_on(const Routing& r, Call& call) {
  const int64_t rows = r.batch * r.chunks();
  const Sorted sorted = allocate_sorted(rows, r.chunk(), true, call);
  const Walk walk = {r, call.allocate<int32_t>(r.batch), sorted,
                     call.allocate<int32_t>(r.batch * 2 * lesser(r.take, r.length))};
  Policy policy(call);
  policy.for_each_team(r.batch, r.length, 100, FindOrigin{r.mask, r.length, walk.origins});
  if (rows > 0) policy.sort(rows, r.chunk(), ScoreKey{walk}, sorted);
  const double cost = 500 * (r.length + static_cast<double>(r.choices) * r.take);
  if (!r.scores_gradient) return policy.for_each_team(r.batch, r.length, cost, Choose{walk});
  policy.for_each_team(r.batch, r.length, cost,
                       Differentiate{walk, call.allocate<Differentiate::Token>(r.batch * r.length),
                                     call.allocate<Differentiate::Step>(r.batch * walk.steps())});
}

}  // namespace attention_grid::routing
