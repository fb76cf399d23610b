// Every op gives the same bits when one axis of all its tensors spans more than 2^31 elements.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>

#include "core/reals.h"
#include "every_op.h"

namespace attention_grid::test {
namespace {

constexpr int kNoAxis = -1;

/// Only the pages that hold elements are ever touched.
class Stretched final : public Supplier {
 public:
  explicit Stretched(int axis) : axis_(axis) {}

  View input(DType dtype, const Shape& shape, std::int64_t bound) override {
    const View view = reserve(dtype, shape);
    for_each_element(view, [&](void* element) {
      if (dtype == DType::boolean) {
        *static_cast<bool*>(element) = random_() % 4 != 0;
      } else if (dtype == DType::i64) {
        *static_cast<std::int64_t*>(element) = static_cast<std::int64_t>(random_() % bound);
      } else {
        store_real({element, dtype}, 0, std::uniform_real_distribution<float>(-1, 1)(random_));
      }
    });
    return view;
  }

  View result(DType dtype, const Shape& shape) override {
    return results_.emplace_back(reserve(dtype, shape));
  }

  std::vector<std::uint64_t> bits_of_results() const {
    std::vector<std::uint64_t> bits;
    for (const View& view : results_) {
      for_each_element(view, [&](void* element) {
        std::memcpy(&bits.emplace_back(), element, size_of(view.dtype));
      });
    }
    return bits;
  }

 private:
  View reserve(DType dtype, const Shape& shape) {
    View view{nullptr, dtype, {DeviceKind::cuda, 0}, static_cast<int>(shape.size())};
    std::int64_t last = 0;
    for (std::int64_t axis = view.rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
      const bool far = axis == axis_ && shape[axis] > 1;
      view.shape[axis] = shape[axis];
      view.strides[axis] =
          far ? round_up<std::int64_t>(0x9000'0000 / (shape[axis] - 1), 4096) : stride;
      last += (shape[axis] - 1) * view.strides[axis];
    }
    const auto bytes = static_cast<std::size_t>(last + 1) * size_of(dtype);
    view.data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (view.data == MAP_FAILED) throw std::bad_alloc();
    madvise(view.data, bytes, MADV_NOHUGEPAGE);
    mappings_.emplace_back(view.data, [bytes](void* data) { munmap(data, bytes); });
    return view;
  }

  static void for_each_element(const View& view, const std::function<void(void*)>& visit) {
    const std::int64_t count =
        std::accumulate(view.shape, view.shape + view.rank, std::int64_t{1}, std::multiplies());
    for (std::int64_t index = 0; index < count; ++index) {
      std::int64_t offset = 0;
      for (std::int64_t axis = 0, rest = index; axis < view.rank; rest /= view.shape[axis++]) {
        offset += rest % view.shape[axis] * view.strides[axis];
      }
      visit(static_cast<char*>(view.data) + offset * size_of(view.dtype));
    }
  }

  int axis_;
  std::mt19937_64 random_;
  std::vector<View> results_;
  std::vector<std::shared_ptr<void>> mappings_;
};

TEST(CudaOffsets, EveryOpReachesPast32Bits) {
  for (const Op& op : every_op()) {
    const auto run = [&](int axis) {
      Stretched tensors(axis);
      op.call(tensors, 2, {});
      return tensors.bits_of_results();
    };
    const std::vector<std::uint64_t> expected = run(kNoAxis);
    for (int axis = 0; axis < 3; ++axis) {
      EXPECT_TRUE(run(axis) == expected) << op.name << " along axis " << axis;
    }
  }
}

}  // namespace
}  // namespace attention_grid::test
