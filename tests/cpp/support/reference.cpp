#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "problem/attention/dropout.h"

namespace attention_grid::test {
namespace {

Expected zeros(int64_t rows, int64_t run) {
  return {std::vector<double>(rows * run), std::vector<double>(rows),
          static_cast<std::size_t>(run)};
}

// Adds factor * terms to one run, where `size` bounds the factor's parts and terms are about 1.
void add(Expected& sum, int64_t row, double factor, double size, const double* terms) {
  for (std::size_t d = 0; d < sum.run; ++d) sum.values[row * sum.run + d] += factor * terms[d];
  sum.squares[row] += size * size;
}

void add(Expected& sum, int64_t index, double term, double size) {
  sum.values[index] += term;
  sum.squares[index] += size * size;
}

double dot(const double* a, const double* b, int count) {
  return std::inner_product(a, a + count, b, 0.0);
}

class Solver {
 public:
  explicit Solver(const Instance& instance)
      : in_(instance),
        c_(instance.c),
        scale_(instance.settings.scale.value_or(1 / std::sqrt(std::max(c_.width, 1)))),
        q_(instance.q.values()),
        k_(instance.k.values()),
        v_(instance.v.values()),
        out_gradient_(instance.out_gradient.values()) {
    const int64_t rows = int64_t{c_.batch} * c_.heads * c_.queries;
    const int64_t key_rows = int64_t{c_.batch} * c_.kv_heads * c_.keys;
    result_ = {zeros(rows, c_.value_width),
               zeros(rows, 1),
               zeros(rows, c_.width),
               zeros(key_rows, c_.width),
               zeros(key_rows, c_.value_width),
               zeros(in_.bias.size(), 1),
               zeros(in_.relative_bias.size(), 1),
               zeros(in_.sinks.size(), 1)};
  }

  Reference solve() && {
    for (row_ = 0; row_ < std::ssize(result_.lse.values); ++row_) {
      b_ = static_cast<int>(row_ / c_.queries / c_.heads);
      h_ = static_cast<int>(row_ / c_.queries % c_.heads);
      i_ = static_cast<int>(row_ % c_.queries);
      select_keys();
      forward();
      backward();
    }
    return std::move(result_);
  }

 private:
  struct Key {
    int j = 0;
    int64_t row = 0;  // In k and v.
    int count = 0;
    double logit = 0;
    double slope = 1;  // Of the logit in scale * q.k.
    double kept = 1;   // The dropout factor.
    double probability = 0;
  };

  Index relative_index(int j) const {
    const int radius = static_cast<int>(in_.relative_bias.view().shape[1] / 2);
    return {0, 0, h_, radius + std::clamp(j - in_.position(b_, i_), -radius, radius)};
  }

  double dropout_factor(int j) const {
    const double rate = in_.settings.dropout;
    if (rate == 0) return 1;
    const Dropout dropout(rate, static_cast<int64_t>(in_.seed.get({})), b_);
    return rate < 1 && dropout.keeps(dropout.query_code(h_, i_), dropout.key_code(j))
               ? 1 / (1 - rate)
               : 0;
  }

  void select_keys() {
    keys_.clear();
    const int64_t first_row = (int64_t{b_} * c_.kv_heads + h_ / (c_.heads / c_.kv_heads)) * c_.keys;
    for (int j = 0; j < c_.keys; ++j) {
      Key key{j, first_row + j, in_.count(b_, h_, i_, j)};
      if (key.count == 0) continue;
      key.logit =
          scale_ * dot(q_.data() + row_ * c_.width, k_.data() + key.row * c_.width, c_.width);
      if (const auto& cap = in_.settings.softcap) {
        const double fraction = std::tanh(key.logit / *cap);
        key.logit = *cap * fraction;
        key.slope = 1 - fraction * fraction;
      }
      if (in_.bias) key.logit += in_.bias.get({b_, h_, i_, j});
      if (in_.relative_bias) key.logit += in_.relative_bias.get(relative_index(j));
      if (in_.alibi_slopes) {
        key.logit -= in_.alibi_slopes.get({0, 0, b_, h_}) * std::abs(in_.position(b_, i_) - j);
      }
      key.kept = dropout_factor(j);
      keys_.push_back(key);
    }
  }

  void forward() {
    const double sink = in_.sinks ? in_.sinks.get({0, 0, 0, h_}) : -INFINITY;
    double top = sink;
    for (const Key& key : keys_) top = std::max(top, key.logit);
    result_.lse.values[row_] = top;
    sink_probability_ = 0;
    if (top == -INFINITY) return;

    double sum = std::exp(sink - top);
    for (Key& key : keys_) sum += key.probability = key.count * std::exp(key.logit - top);
    add(result_.lse, row_, std::log(sum), 1);
    result_.largest_logit = std::max(result_.largest_logit, std::abs(top));
    sink_probability_ = std::exp(sink - top) / sum;
    for (Key& key : keys_) {
      key.probability /= sum;
      const double weight = key.probability * key.kept;
      add(result_.out, row_, weight, weight, v_.data() + key.row * c_.value_width);
    }
  }

  // The gradient of a logit is its probability times (dout.v - dout.out + dlse).
  void backward() {
    const int width = c_.value_width;
    const double* dout = out_gradient_.data() + row_ * width;
    const double dlse = in_.lse_gradient ? in_.lse_gradient.get({0, b_, h_, i_}) : 0;
    const double delta = dot(dout, result_.out.values.data() + row_ * width, width) - dlse;
    const double delta_size = std::abs(delta) + std::abs(dlse) + std::sqrt(width);
    if (in_.sinks)
      add(result_.sinks, h_, -sink_probability_ * delta, sink_probability_ * delta_size);
    for (const Key& key : keys_) {
      const double weight = key.probability * key.kept;
      add(result_.v, key.row, weight, weight, dout);
      const double agreement = key.kept * dot(dout, v_.data() + key.row * width, width);
      const double dlogit = key.probability * (agreement - delta);
      const double size = key.probability * (std::abs(agreement) + delta_size);
      if (in_.bias) add(result_.bias, in_.bias.row_major_offset({b_, h_, i_, key.j}), dlogit, size);
      if (in_.relative_bias) {
        add(result_.relative_bias, in_.relative_bias.row_major_offset(relative_index(key.j)),
            dlogit, size);
      }
      const double dproduct = dlogit * key.slope * scale_;
      add(result_.q, row_, dproduct, size * scale_, k_.data() + key.row * c_.width);
      add(result_.k, key.row, dproduct, size * scale_, q_.data() + row_ * c_.width);
    }
  }

  const Instance& in_;
  const Case& c_;
  double scale_;
  std::vector<double> q_, k_, v_, out_gradient_;
  Reference result_;

  // The current query.
  int64_t row_ = 0;
  int b_ = 0, h_ = 0, i_ = 0;
  std::vector<Key> keys_;
  double sink_probability_ = 0;
};

}  // namespace

Reference compute_reference(const Instance& instance) { return Solver(instance).solve(); }

}  // namespace attention_grid::test
