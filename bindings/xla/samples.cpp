#include "xla/samples.h"

#include <iterator>
#include <stdexcept>

namespace attention_grid::python::xla {
namespace {

void require(bool condition) {
  if (!condition) throw std::invalid_argument("XLA's buffers do not have the shapes of the call");
}

template <class T>
T checked(const ffi::ErrorOr<T>& buffer) {
  require(buffer.has_value());
  return buffer.value();
}

}  // namespace

Samples::Samples(const Invocation& invocation, ffi::RemainingArgs operands,
                 ffi::RemainingRets results, std::int64_t rank) {
  const auto first = checked(results.get<ffi::AnyBuffer>(0))->dimensions();
  require(rank >= 0 && rank <= std::ssize(first));
  mapped_.assign(first.begin(), first.end() - rank);
  for (const std::int64_t size : mapped_) count_ *= size;

  std::size_t operand = 0;
  std::size_t result = 0;
  for (const Invocation::Tensor& tensor : invocation.tensors()) {
    const ffi::AnyBuffer buffer = tensor.is_result
                                      ? *checked(results.get<ffi::AnyBuffer>(result++))
                                      : checked(operands.get<ffi::AnyBuffer>(operand++));
    require(buffer.dimensions().size() >= mapped_.size());
    std::size_t bytes = tensor.bytes;
    for (std::size_t axis = 0; axis < mapped_.size(); ++axis) {
      const std::int64_t size = buffer.dimensions()[axis];
      require(size == mapped_[axis] || (size == 1 && !tensor.is_result));
      bytes *= size;
    }
    require(bytes == buffer.size_bytes());
    sources_.push_back({buffer, tensor.bytes});
  }
}

std::vector<void*> Samples::data(std::int64_t sample) const {
  std::vector<void*> addresses;
  addresses.reserve(sources_.size());
  for (const auto& [buffer, sample_bytes] : sources_) {
    auto* address = static_cast<char*>(buffer.untyped_data());
    std::size_t stride = sample_bytes;
    std::int64_t rest = sample;
    for (std::size_t axis = mapped_.size(); axis-- > 0; rest /= mapped_[axis]) {
      const std::int64_t size = buffer.dimensions()[axis];
      address += rest % size * stride;
      stride *= size;
    }
    addresses.push_back(address);
  }
  return addresses;
}

}  // namespace attention_grid::python::xla
