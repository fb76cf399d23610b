// A fixture for the tests of one compiled kernel: a dtype and a head dimension.
#pragma once

#include <gtest/gtest.h>

#include <tuple>

#include "deterministic.h"
#include "support/compare.h"

namespace attention_grid::test {

class OneKernel : public testing::TestWithParam<std::tuple<DType, int>> {
 protected:
  void TearDown() override { deterministic_calls = false; }
  static Case sized(int heads, int queries, int keys, const char* options,
                    const char* pattern = "") {
    const auto [dtype, width] = GetParam();
    return {.seed = static_cast<std::uint64_t>(width + queries),
            .dtype = dtype,
            .batch = 1,
            .heads = heads,
            .kv_heads = 1,
            .queries = queries,
            .keys = keys,
            .width = width,
            .value_width = width,
            .options = options,
            .pattern = pattern};
  }
};

}  // namespace attention_grid::test
