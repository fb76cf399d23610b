#include "xla/invocation.h"

#include <bit>
#include <iterator>
#include <new>
#include <stdexcept>
#include <utility>

#include "core/portable.h"

namespace attention_grid::python::xla {
namespace {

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
  bool empty() const { return rest_.empty(); }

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
  require(dtype >= 0 && dtype <= static_cast<int>(DType::i8) && shape.size() <= View::kMaxRank &&
          (!swapped || shape.size() > 2));

  View view;
  view.dtype = static_cast<DType>(dtype);
  view.rank = static_cast<int>(shape.size());
  bytes = size_of(view.dtype);
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = static_cast<std::int64_t>(bytes / size_of(view.dtype));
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

std::vector<View> read_tensors(Codes& codes, std::vector<Invocation::Tensor>& tensors) {
  std::vector<View> views;
  for (std::int64_t count = codes.next(); count > 0; --count) {
    const auto tag = static_cast<Tag>(codes.next());
    if (tag != Tag::none) tensors.push_back({tag == Tag::result, 0});
    views.push_back(tag == Tag::none ? View{} : read_tensor(codes, tensors.back().bytes));
  }
  return views;
}

schema::Value read_option(Codes& codes) {
  switch (const auto tag = static_cast<Tag>(codes.next())) {
    case Tag::integer:
      return codes.next();
    case Tag::number:
      return std::bit_cast<double>(codes.next());
    case Tag::integers: {
      const auto list = codes.list();
      return std::vector(list.begin(), list.end());
    }
    default:
      require(tag == Tag::none);
      return {};
  }
}

struct XlaCall final : schema::Arguments {
  XlaCall(const Arguments& arguments, const Context& context)
      : Arguments(arguments), context(context) {}

  void launch(const schema::Op::Function& function) override { function(context); }

  const Context& context;
};

}  // namespace

Invocation::Invocation(std::string_view op, std::span<const std::int64_t> integers) {
  constexpr std::string_view kBackward = "_backward";
  arguments_.is_backward = op.ends_with(kBackward);
  if (arguments_.is_backward) op.remove_suffix(kBackward.size());
  const auto found = schema::schemas().find(op);
  require(found != schema::schemas().end());
  schema_ = &found->second;

  Codes codes(integers);
  arguments_.inputs = read_tensors(codes, tensors_);
  for (std::int64_t count = codes.next(); count > 0; --count) {
    arguments_.options.push_back(read_option(codes));
  }
  arguments_.results = read_tensors(codes, tensors_);
  if (!arguments_.is_backward) return;
  arguments_.upstream = read_tensors(codes, tensors_);
  arguments_.gradients = read_tensors(codes, tensors_);
  while (!codes.empty()) arguments_.directions.push_back(read_tensors(codes, tensors_));
  arguments_.is_backward = !arguments_.gradients.empty();
}

void Invocation::run(std::span<void* const> data, Device device, const Context& context) const {
  XlaCall call(arguments_, context);
  auto address = data.begin();
  const auto place = [&](std::vector<View>& group) {
    for (View& view : group) {
      if (!view) continue;
      view.data = *address++;
      view.device = device;
    }
  };
  for (auto* group : {&call.inputs, &call.results, &call.upstream, &call.gradients}) place(*group);
  for (std::vector<View>& direction : call.directions) place(direction);
  call.run(*schema_);
}

}  // namespace attention_grid::python::xla
