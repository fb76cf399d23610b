// Holds the library's results against the reference.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "support/case.h"

namespace attention_grid::test {

/// The largest relative error of rounding to `dtype`.
double unit_roundoff(DType dtype);

/// Calls `test` under each kernel set.
void for_each_kernel_set(const std::function<void()>& test);

/// Runs inference and training under each kernel set and checks every result. An error may reach a
/// few unit roundoffs of the terms that were added up; a result with no terms must be exactly 0.
testing::AssertionResult matches_reference(const Instance& instance);
testing::AssertionResult matches_reference(const Case& c);

/// The same for another way to train the instance.
testing::AssertionResult matches_reference(const Instance& instance,
                                           const std::function<Results()>& train);

/// For worked examples. NaN matches NaN.
testing::AssertionResult holds(const Tensor& tensor, const std::vector<double>& expected,
                               double tolerance = 1e-5);

}  // namespace attention_grid::test
