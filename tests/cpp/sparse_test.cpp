#include "attention_grid/sparse.h"

#include <stdexcept>

#include "support/compare.h"
#include "support/device.h"

namespace attention_grid::test {
namespace {

Tensor labels(DType dtype, const std::vector<double>& values) {
  return {dtype, {1, static_cast<std::int64_t>(values.size()), 1}, values};
}

Tensor results(std::int64_t count) { return {DType::i64, {1, count, 1}}; }

TEST(Sparse, HashesToTheLargestSignedProjection) {
  const Tensor projections(DType::bf16, {1, 4, 1, 2}, {1, 2, -3, 2, 1, -2, 1, -1});
  const Tensor even = results(4);
  const Tensor odd = results(4);
  lsh_buckets(projections, 4, even, test_context());
  lsh_buckets(projections, 3, odd, test_context());
  synchronize();
  EXPECT_TRUE(holds(even, {1, 2, 3, 0}));
  EXPECT_TRUE(holds(odd, {1, 2, 0, 0}));
}

TEST(Sparse, CompactsAndPads) {
  const Tensor index = results(5);
  const Tensor padded = results(5);
  const Tensor counts(DType::i64, {1, 1});
  compaction_index(labels(DType::boolean, {0, 1, 0, 1, 1}), index, counts, test_context());
  pad_index(index, counts, -7, padded, test_context());
  synchronize();
  EXPECT_TRUE(holds(index, {1, 3, 4, 0, 2}));
  EXPECT_TRUE(holds(counts, {3}));
  EXPECT_TRUE(holds(padded, {1, 3, 4, -7, -7}));
}

TEST(Sparse, SortsStably) {
  const Tensor ids = results(5);
  const Tensor index = results(5);
  sort_buckets(labels(DType::i32, {2, -1, 2, 0, -1}), ids, index, test_context());
  synchronize();
  EXPECT_TRUE(holds(ids, {-1, -1, 0, 2, 2}));
  EXPECT_TRUE(holds(index, {1, 4, 3, 0, 2}));
}

TEST(Sparse, GathersAndSumsBack) {
  const Tensor index = labels(DType::i64, {2, -1, 0, 2});
  const Tensor out(DType::f16, {1, 4, 1, 2});
  const Tensor grad_x(DType::f16, {1, 3, 1, 2}, Layout::stepped);
  gather_tokens(Tensor(DType::f16, {1, 3, 1, 2}, {1, 2, 3, 4, 5, 6}), index, out, test_context());
  gather_tokens_backward(index, out, grad_x, test_context());
  synchronize();
  EXPECT_TRUE(holds(out, {5, 6, 0, 0, 1, 2, 5, 6}));
  EXPECT_TRUE(holds(grad_x, {1, 2, 0, 0, 10, 12}));
  EXPECT_TRUE(grad_x.gaps_are_untouched());
}

TEST(Sparse, GathersRowsOfWholeSixteenBytePieces) {
  const Tensor index = labels(DType::i64, {1, -1, 1});
  const Tensor x(DType::f32, {1, 2, 1, 8}), grad_x(DType::f32, {1, 2, 1, 8});
  const Tensor out(DType::f32, {1, 3, 1, 8});
  gather_tokens(x.fill([](const Index& i) { return 10 * i[1] + i[3]; }), index, out,
                test_context());
  gather_tokens_backward(index, out, grad_x, test_context());
  synchronize();
  EXPECT_TRUE(holds(out, {10, 11, 12, 13, 14, 15, 16, 17, 0,  0,  0,  0,
                          0,  0,  0,  0,  10, 11, 12, 13, 14, 15, 16, 17}));
  EXPECT_TRUE(holds(grad_x, {0, 0, 0, 0, 0, 0, 0, 0, 20, 22, 24, 26, 28, 30, 32, 34}));
}

TEST(Sparse, AnIndexPastTheEndIsRefusedOrSelectsZeros) {
  const Tensor x(DType::f32, {1, 1, 1, 1}, {4});
  const Tensor index = labels(DType::i32, {1});
  const Tensor out(DType::f32, {1, 1, 1, 1}, {9});
  if (test_device().kind == DeviceKind::cpu) {
    EXPECT_THROW(gather_tokens(x, index, out, test_context()), std::invalid_argument);
    EXPECT_TRUE(holds(out, {9}));
  } else {
    gather_tokens(x, index, out, test_context());
    synchronize();
    EXPECT_TRUE(holds(out, {0}));
  }
}

TEST(Sparse, MergesPositions) {
  const Tensor queries = results(5);
  const Tensor keys = results(5);
  const Tensor slots = results(3);
  merge_positions(labels(DType::i32, {7, -1, 2}), labels(DType::i64, {2, 9}), true,
                  {queries, keys, slots}, test_context());
  synchronize();
  EXPECT_TRUE(holds(queries, {-1, 2, 0, -1, -1}));
  EXPECT_TRUE(holds(keys, {0, -1, -1, 1, -1}));
  EXPECT_TRUE(holds(slots, {2, 4, 1}));
}

}  // namespace
}  // namespace attention_grid::test
