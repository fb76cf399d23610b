#include "xla/invocation.h"

#include <sys/mman.h>

#include <bit>
#include <iterator>
#include <memory>
#include <new>
#include <stdexcept>
#include <utility>

namespace attention_grid::python::xla {
namespace {

constexpr std::size_t kElementBytes[] = {4, 8, 2, 2, 1, 4, 8};  // By DType.
constexpr std::size_t kMostBytes = std::size_t{1} << 48;

void require(bool condition) {
  if (!condition) {
    throw std::invalid_argument("the call does not come from this version of AttentionGrid.jax");
  }
}

class Codes {
 public:
  explicit Codes(std::span<const std::int64_t> codes) : rest_(codes) {}

  std::int64_t next() { return take(1)[0]; }
  std::span<const std::int64_t> list() { return take(next()); }

 private:
  std::span<const std::int64_t> take(std::int64_t count) {
    require(count >= 0 && count <= std::ssize(rest_));
    const auto taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  std::span<const std::int64_t> rest_;
};

View read_tensor(Codes& codes, std::size_t& bytes) {
  const std::int64_t dtype = codes.next();
  const bool swapped = codes.next() != 0;
  const auto shape = codes.list();
  require(dtype >= 0 && dtype < std::ssize(kElementBytes) && shape.size() <= View::kMaxRank &&
          (!swapped || shape.size() > 2));

  View view;
  view.dtype = static_cast<DType>(dtype);
  view.rank = static_cast<int>(shape.size());
  bytes = kElementBytes[dtype];
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = static_cast<std::int64_t>(bytes / kElementBytes[dtype]);
    if (__builtin_mul_overflow(bytes, shape[axis], &bytes) || bytes > kMostBytes) {
      throw std::bad_alloc();
    }
  }
  if (swapped) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  return view;
}

Value read_value(Codes& codes, std::vector<Invocation::Tensor>& tensors) {
  switch (const auto tag = static_cast<Tag>(codes.next())) {
    case Tag::flag:
      return codes.next() != 0;
    case Tag::integer:
      return codes.next();
    case Tag::number:
      return std::bit_cast<double>(codes.next());
    case Tag::integers: {
      const auto list = codes.list();
      return std::vector(list.begin(), list.end());
    }
    case Tag::operand:
    case Tag::result:
      tensors.push_back({tag == Tag::result, 0});
      return read_tensor(codes, tensors.back().bytes);
    default:
      require(tag == Tag::none);
      return {};
  }
}

}  // namespace

Invocation::Invocation(std::string_view op, std::span<const std::int64_t> integers) {
  const auto found = definitions().find(op);
  require(found != definitions().end());
  op_ = found->second;

  Codes codes(integers);
  group_starts_.push_back(0);
  for (int group = std::holds_alternative<Forward>(op_) ? 3 : 5; group > 0; --group) {
    for (std::int64_t count = codes.next(); count > 0; --count) {
      values_.push_back(read_value(codes, tensors_));
    }
    group_starts_.push_back(values_.size());
  }
}

void Invocation::run(std::span<void* const> data, Device device, const Context& context) const {
  std::vector<Value> values = values_;
  auto address = data.begin();
  for (Value& value : values) {
    if (View* view = std::get_if<View>(&value)) {
      view->data = *address++;
      view->device = device;
    }
  }
  const auto group = [&](int index) {
    const auto first = values.begin();
    return Items({first + group_starts_[index], first + group_starts_[index + 1]}, context);
  };
  if (const auto* forward = std::get_if<Forward>(&op_)) {
    (*forward)(group(0), group(1), group(2));
  } else {
    std::get<Backward>(op_)(group(0), group(1), group(2), group(3), group(4));
  }
}

// An op checks its arguments before it starts on a device, and refuses to start on one with a
// negative index. The checks may read indices, so the tensors lie in zero pages that cost nothing.
void Invocation::validate() const {
  const auto room = [](const Tensor& tensor) { return tensor.bytes / 64 * 64 + 64; };
  std::size_t total = 64;
  for (const Tensor& tensor : tensors_) total += room(tensor);
  void* zeros = mmap(nullptr, total, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (zeros == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<void> owner(zeros, [total](void* pages) { munmap(pages, total); });

  std::vector<void*> data;
  auto* next = static_cast<char*>(zeros);
  for (const Tensor& tensor : tensors_) data.push_back(std::exchange(next, next + room(tensor)));
  try {
    run(data, {DeviceKind::cpu, -1}, {});
  } catch (const std::out_of_range&) {  // The refusal of the device: every check has passed.
  }
}

}  // namespace attention_grid::python::xla
