// Turns an op's arguments into Strided tensors, or throws BadArgument with a message that
// names the op, the argument, what it got and what it expects. Success builds no string.
#pragma once

#include <initializer_list>
#include <string>

#include "attention_grid/view.h"
#include "core/footprint.h"
#include "core/portable.h"

namespace attention_grid {

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kFloats = {DType::f32, DType::f64, DType::bf16, DType::f16};
inline constexpr DTypes kIntegers = {DType::i32, DType::i64};
inline constexpr DTypes kBoolean = {DType::boolean};

/// One axis that an argument must have, and the stride of Strided that it becomes.
struct Axis {
  static constexpr int64_t kAny = -1;

  const char* name;
  int64_t size;
  int64_t Strided::*stride;

  static Axis batch(int64_t size = kAny) { return {"B", size, &Strided::batch}; }
  static Axis head(const char* name, int64_t size = kAny) { return {name, size, &Strided::head}; }
  static Axis row(const char* name, int64_t size = kAny) { return {name, size, &Strided::row}; }
  static Axis column(const char* name, int64_t size = kAny) {
    return {name, size, &Strided::column};
  }
};

using Axes = std::initializer_list<Axis>;

/// The device of tensors that have shapes and no memory, as a compiler's do. A forward
/// function checks such arguments and returns.
inline constexpr Device kShapesOnly{DeviceKind{0xFE}};

/// It remembers the tensors that it has passed, and refuses an output that overlaps another.
class Checker {
 public:
  enum class Pass : uint8_t { forward, backward };

  /// Every tensor must be on `device`.
  Checker(const char* op, Device device, Pass pass = Pass::forward)
      : op_(op), device_(device), pass_(pass) {}

  Device device() const { return device_; }
  bool on_host() const { return device_.kind == DeviceKind::cpu; }
  bool shapes_only() const { return device_ == kShapesOnly; }

  /// A tensor with exactly these axes.
  Strided input(const char* name, const View& view, DTypes dtypes, Axes axes) const;

  /// The same, with memory of its own and an address for each element.
  Strided output(const char* name, const View& view, DTypes dtypes, Axes axes) const;

  /// An output that may also be the very same view as an input which has been checked.
  Strided output_in_place(const char* name, const View& view, DTypes dtypes, Axes axes) const;

  /// An output of the forward pass, and so an input of the backward pass.
  Strided result(const char* name, const View& view, DTypes dtypes, Axes axes) const;

  /// A tensor that may lack leading axes, and may have size 1 on all but its last `exact` axes.
  Strided broadcast(const char* name, const View& view, DTypes dtypes, Axes axes,
                    int exact = 0) const;

  /// The gradient of `of`, a tensor that was broadcast to `axes`: an output of its shape.
  Strided gradient(const char* name, const View& view, DTypes dtypes, const View& of,
                   Axes axes) const;

  /// `value`, which must lie within [low, high].
  int32_t within(const char* name, int64_t value, int32_t low, int32_t high) const;

  /// Refuses more than 2^40 rows, so that no size of scratch memory overflows.
  void rows(const char* name, const Extents& extents) const;

  /// For an op whose CUDA kernels have no float64.
  void refuse_f64_on_cuda(const char* name, const View& view) const;

  /// Throws "op: name must expectation, got actual".
  [[noreturn]] void fail(const char* name, const std::string& expectation,
                         const std::string& actual) const;
  [[noreturn]] void fail(const char* name, const std::string& expectation, double actual) const;

 private:
  enum class Use : uint8_t { read, write, write_in_place };

  struct Passed {
    const char* name;
    Footprint footprint;
    bool written;
  };

  /// Later tensors are held against these, but not against each other.
  static constexpr int kRemembered = 48;

  Strided exactly(const char* name, const View& view, DTypes dtypes, Axes axes, Use use) const;
  Strided stretched(const char* name, const View& view, DTypes dtypes, Axes axes, int exact) const;
  void check_memory(const char* name, const View& view, DTypes dtypes) const;
  void check_layout(const char* name, const View& view, Use use) const;

  const char* op_;
  Device device_;
  Pass pass_;
  mutable int passed_count_ = 0;
  mutable Passed passed_[kRemembered];
};

/// Such as "[2, 8, 128]".
std::string describe_shape(const View& view);

}  // namespace attention_grid
