#include "support/compare.h"

#include <cmath>
#include <sstream>
#include <utility>

#include "support/reference.h"

namespace attention_grid::test {
namespace {

class Comparison {
 public:
  Comparison(const Reference& reference, DType dtype, int width)
      : reference_(reference),
        // Kernels round probabilities to the inputs' dtype, and each step of a logit's sum to the
        // accumulator's.
        roundoff_(unit_roundoff(dtype) + unit_roundoff(accumulator_dtype(dtype)) *
                                             (8 + std::sqrt(width) + 2 * reference.largest_logit)),
        underflow_(dtype == DType::f16 ? 4e-6 : 1e-30) {}

  void forward(const std::string& where, const Results& results) {
    check(where + " out", results.out, reference_.out);
    check(where + " lse", results.lse, reference_.lse, 1);
  }

  void backward(const std::string& where, const Results& results) {
    check(where + " dq", results.q, reference_.q);
    check(where + " dk", results.k, reference_.k);
    check(where + " dv", results.v, reference_.v);
    check(where + " dbias", results.bias, reference_.bias);
    check(where + " drelative_bias", results.relative_bias, reference_.relative_bias);
    check(where + " dsinks", results.sinks, reference_.sinks);
  }

  std::string faults() const { return faults_.str(); }

 private:
  void check(const std::string& name, const Tensor& tensor, const Expected& expected,
             double roundoffs = 6) {
    if (!tensor.gaps_are_untouched()) faults_ << "\n  " << name << ": wrote between its elements";
    const std::vector<double> values = tensor.values();
    const double own = 2 * unit_roundoff(tensor.view().dtype);
    int wrong = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double wanted = expected.values[i];
      const double size = std::sqrt(expected.squares[i / expected.run]);
      const double coherent = roundoffs > 1 ? roundoff_ : 0;
      const double tolerance = size == 0 ? 0
                                         : roundoffs * roundoff_ * size +
                                               (own + coherent) * std::abs(wanted) + underflow_;
      if (values[i] == wanted || std::abs(values[i] - wanted) <= tolerance || wrong++ > 0) continue;
      faults_ << "\n  " << name << coordinates(tensor, i) << " is " << values[i] << ", not "
              << wanted << " within " << tolerance;
    }
    if (wrong > 0) faults_ << " (" << wrong << " of " << values.size() << " are wrong)";
  }

  static std::string coordinates(const Tensor& tensor, std::size_t offset) {
    Shape index = tensor.shape();
    for (auto axis = index.rbegin(); axis != index.rend(); ++axis) {
      offset /= std::exchange(*axis, offset % *axis);
    }
    return testing::PrintToString(index);
  }

  const Reference& reference_;
  double roundoff_;
  double underflow_;
  std::ostringstream faults_;
};

}  // namespace

double unit_roundoff(DType dtype) {
  if (dtype == DType::f64) return 0x1p-53;
  if (dtype == DType::f32) return 0x1p-24;
  return dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

void for_each_kernel_set(const std::function<void()>& test) {
  const std::vector<std::string> names = kernel_sets();
  // Backwards, so that the first set, which is the default, stays in use.
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    SCOPED_TRACE(*name);
    use_kernel_set(*name);
    test();
  }
}

testing::AssertionResult matches_reference(const Instance& instance,
                                           const std::function<Results()>& train) {
  const Reference reference = compute_reference(instance);
  Comparison comparison(reference, instance.c.dtype, instance.c.width);
  for (const std::string& name : kernel_sets()) {
    use_kernel_set(name);
    comparison.forward(name + " inference", instance.infer());
    const Results results = train();
    comparison.forward(name + " training", results);
    comparison.backward(name, results);
  }
  if (comparison.faults().empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << instance.c << comparison.faults();
}

testing::AssertionResult matches_reference(const Instance& instance) {
  return matches_reference(instance, [&] { return instance.train(); });
}

testing::AssertionResult matches_reference(const Case& c) { return matches_reference(Instance(c)); }

testing::AssertionResult holds(const Tensor& tensor, const std::vector<double>& expected,
                               double tolerance) {
  const std::vector<double> values = tensor.values();
  if (values.size() != expected.size()) {
    return testing::AssertionFailure() << values.size() << " values, not " << expected.size();
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] == expected[i] || (std::isnan(values[i]) && std::isnan(expected[i])) ||
        (std::isfinite(expected[i]) &&
         std::abs(values[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i])))) {
      continue;
    }
    return testing::AssertionFailure()
           << "value " << i << " is " << values[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace attention_grid::test
