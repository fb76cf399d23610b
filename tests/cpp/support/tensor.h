// An owning tensor on the test device, read and written as doubles.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "attention_grid/context.h"

namespace attention_grid::test {

using Shape = std::vector<std::int64_t>;

/// Always four coordinates: a tensor with fewer axes uses the last ones.
using Index = std::array<std::int64_t, 4>;

enum class Layout : std::uint8_t {
  contiguous,
  heads_inside,  ///< The two axes before the last are swapped in memory, as in [B, N, H, D].
  transposed,    ///< The last two are.
  stepped,       ///< Every second element.
  odd_offset,    ///< One element after an aligned address.
  reversed,      ///< The axis before the last runs backwards.
  expanded,      ///< The first axis has stride 0. For inputs only.
};

/// Copies share their memory, which starts with all bits set: NaN in every floating dtype.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, const Shape& shape, Layout layout = Layout::contiguous);
  Tensor(DType dtype, const Shape& shape, const std::vector<double>& values);

  explicit operator bool() const { return static_cast<bool>(view_); }
  operator const View&() const { return view_; }  // NOLINT(google-explicit-constructor)
  const View& view() const { return view_; }
  Shape shape() const { return {view_.shape, view_.shape + view_.rank}; }
  std::int64_t size() const;

  /// Axes of size 1 broadcast, here and in the next two.
  double get(const Index& index) const;
  void set(const Index& index, double value) const;
  std::int64_t row_major_offset(const Index& index) const;

  const Tensor& fill(const std::function<double(const Index&)>& value) const;

  /// The same memory, with a stride of 0 on `axis`.
  Tensor expanded(int axis) const {
    Tensor result = *this;
    result.view_.strides[axis] = 0;
    return result;
  }

  /// In row-major order; empty for a tensor that is left out.
  std::vector<double> values() const;

  /// Whether the memory between the elements still has all bits set.
  bool gaps_are_untouched() const;

 private:
  void for_each(const std::function<void(const Index&)>& visit) const;
  unsigned char* address(const Index& index) const;

  View view_;
  std::shared_ptr<unsigned char> memory_;
  std::size_t bytes_ = 0;
};

/// Hands out memory that the host can read, with all bits set, so that an op cannot rely on zeros.
class PoisoningAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Device device) override;
  void release(void* block, Device device) noexcept override;
};

}  // namespace attention_grid::test
