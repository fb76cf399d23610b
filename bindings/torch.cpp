#include "torch.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "core/huge_pages.h"
#include "module.h"
#include "reader.h"

namespace attention_grid::python {
namespace {

// The Python objects are held until the process ends.
struct Torch {
  using Range = void (*)(std::int64_t begin, std::int64_t end, void* state);

  const dlpack::Exchange* exchange;
  int (*parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain, Range, void* state);
  int (*thread_count)(std::uint32_t* count);
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle is_negated;
  nb::handle requires_grad;
  nb::handle is_deterministic;
  nb::handle is_grad_enabled;
  nb::handle increment_version;
  nb::handle module;
  nb::handle empty_like;
  nb::handle new_empty_strided;
  nb::handle dtype_keyword;
  nb::handle dtypes[static_cast<int>(DType::i8) + 1];
};

template <class Function>
void look_up(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) {
    throw nb::import_error((std::string("this PyTorch lacks the function ") + name).c_str());
  }
}

Torch load_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const auto keep = [](nb::object object) { return object.release(); };
  Torch torch{};
  torch.tensor_type = keep(module.attr("Tensor"));
  torch.parameter_type = keep(module.attr("nn").attr("Parameter"));
  torch.is_negated = keep(torch.tensor_type.attr("is_neg"));
  torch.requires_grad = keep(nb::steal(PyUnicode_InternFromString("requires_grad")));
  torch.is_deterministic = keep(module.attr("are_deterministic_algorithms_enabled"));
  torch.is_grad_enabled = keep(module.attr("is_grad_enabled"));
  torch.increment_version = keep(module.attr("autograd").attr("graph").attr("increment_version"));
  torch.module = keep(module);
  torch.empty_like = keep(nb::steal(PyUnicode_InternFromString("empty_like")));
  torch.new_empty_strided = keep(nb::steal(PyUnicode_InternFromString("new_empty_strided")));
  torch.dtype_keyword = keep(nb::make_tuple(nb::steal(PyUnicode_InternFromString("dtype"))));
  for (int i = 0; i < std::ssize(torch.dtypes); ++i) {
    torch.dtypes[i] = keep(module.attr(name_of(static_cast<DType>(i))));
  }

  const nb::capsule exchange = torch.tensor_type.attr("__dlpack_c_exchange_api__");
  torch.exchange = static_cast<const dlpack::Exchange*>(exchange.data());
  if (torch.exchange->version.major != dlpack::kMajorVersion) {
    throw nb::import_error("this PyTorch does not offer version 1 of DLPack");
  }

  const nb::str path(module.attr("_C").attr("__file__"));
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  look_up(library, "torch_parallel_for", torch.parallel_for);
  look_up(library, "torch_get_num_threads", torch.thread_count);
  return torch;
}

// Not a static initialiser: importing may release the GIL, and a second thread that waited on the
// initialiser's lock while holding the GIL would deadlock. The first call has the GIL.
const Torch& torch() {
  static Torch loaded{};
  if (loaded.exchange == nullptr) loaded = load_torch();
  return loaded;
}

class TorchExecutor final : public Executor {
 public:
  int concurrency() const override {
    std::uint32_t count = 1;
    torch().thread_count(&count);
    return static_cast<int>(count);
  }

  void run(int workers, Task task, void* state) override {
    struct Job {
      Task task;
      void* state;
    } job{task, state};
    const Torch::Range range = [](std::int64_t begin, std::int64_t end, void* data) {
      const Job& job = *static_cast<const Job*>(data);
      for (std::int64_t worker = begin; worker < end; ++worker) {
        job.task(job.state, static_cast<int>(worker));
      }
    };
    if (torch().parallel_for(0, workers, 1, range, &job) != 0) {
      throw std::runtime_error("PyTorch's thread pool failed");
    }
  }
};

std::size_t bytes_of(const dlpack::Tensor& tensor) {
  std::size_t bytes = tensor.dtype.bits / 8;
  for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

/// Returns its address.
void* prepare_pages(nb::handle tensor) {
  const Description description(tensor);
  if (!description) throw nb::python_error();
  const dlpack::Tensor& found = description.tensor();
  void* data = static_cast<char*>(found.data) + found.byte_offset;
  if (found.device.device_type == dlpack::kCpu) prefer_huge_pages(data, bytes_of(found));
  return data;
}

nb::tuple as_tuple(const std::int64_t* numbers, int count) {
  auto items = nb::steal<nb::tuple>(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    NB_TUPLE_SET_ITEM(items.ptr(), i, nb::int_(numbers[i]).release().ptr());
  }
  return items;
}

bool is_alike(const View& a, const View& b) {
  bool alike = a.dtype == b.dtype && a.rank == b.rank;
  for (int axis = 0; alike && axis < a.rank; ++axis) {
    alike = a.shape[axis] == b.shape[axis] &&
            (a.shape[axis] == 1 || a.strides[axis] == b.strides[axis]);
  }
  return alike;
}

nb::object empty_strided(const View& view, nb::handle model) {
  const Torch& api = torch();
  const nb::tuple shape = as_tuple(view.shape, view.rank);
  const nb::tuple strides = as_tuple(view.strides, view.rank);
  PyObject* const arguments[] = {model.ptr(), shape.ptr(), strides.ptr(),
                                 api.dtypes[static_cast<int>(view.dtype)].ptr()};
  nb::object tensor = nb::steal(PyObject_VectorcallMethod(api.new_empty_strided.ptr(), arguments, 3,
                                                          api.dtype_keyword.ptr()));
  if (!tensor) throw nb::python_error();
  return tensor;
}

// Whether a kernel that reads the tensor's memory sees its values. Subclasses, wrappers of
// torch.func, lazily negated or lazily zero tensors and other devices need PyTorch's dispatcher.
bool is_plain(nb::handle object) {
  if (!is_ordinary(object)) return false;
  const Description description(object);
  if (!description) {
    PyErr_Clear();
    return false;
  }
  const dlpack::Tensor& tensor = description.tensor();
  const std::int32_t device = tensor.device.device_type;
  const bool has_memory = tensor.data != nullptr || bytes_of(tensor) == 0;
  return (device == dlpack::kCpu || device == dlpack::kCuda) && has_memory;
}

nb::object plain_requires_grad(const nb::tuple& tensors, std::size_t required) {
  bool any = false;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const nb::handle tensor = NB_TUPLE_GET_ITEM(tensors.ptr(), i);
    if (tensor.is_none() && i >= required) continue;
    if (!is_plain(tensor)) return nb::none();
    any = any || requires_grad(tensor);
  }
  return nb::bool_(any);
}

}  // namespace

bool is_ordinary(nb::handle object) {
  const Torch& api = torch();
  const bool is_exact = object.type().is(api.tensor_type) || object.type().is(api.parameter_type);
  return is_exact && api.is_negated(object).is(Py_False);
}

bool requires_grad(nb::handle tensor) {
  return nb::getattr(tensor, torch().requires_grad).is(Py_True);
}

bool is_grad_enabled() { return torch().is_grad_enabled().is(Py_True); }

void note_write(nb::handle tensor) { torch().increment_version(tensor); }

Description::Description(nb::handle tensor) {
  const dlpack::Exchange& exchange = *torch().exchange;
  is_valid_ = (exchange.describe != nullptr ? exchange.describe(tensor.ptr(), &borrowed_)
                                            : exchange.share(tensor.ptr(), &owned_)) == 0;
}

Description::~Description() {
  if (owned_ != nullptr && owned_->release != nullptr) owned_->release(owned_);
}

// DLPack's own `allocate` gives row-major tensors only, whose storage cannot be resized or freed.
nb::object new_tensor(View& view, nb::handle model, const View& model_view) {
  const Torch& api = torch();
  nb::object tensor = is_alike(view, model_view) ? api.module.attr(api.empty_like)(model)
                                                 : empty_strided(view, model);
  view.data = prepare_pages(tensor);
  view.device = model_view.device;
  return tensor;
}

TorchResources::TorchResources(Device device) {
  static TorchExecutor executor;
  const Torch& api = torch();
  context_.executor = &executor;
  context_.plans = &shared_plans();
  if (device.kind == DeviceKind::cpu) return;
  if (api.exchange->current_stream(dlpack::kCuda, device.index, &context_.stream) != 0) {
    throw nb::python_error();
  }
  context_.allocator = this;
  context_.deterministic = api.is_deterministic().is(Py_True);
}

// PyTorch's caching allocator ties a block to the current stream, which is the one that the op runs
// on, and takes it from the right pool while a CUDA graph is being captured.
void* TorchResources::allocate(std::size_t bytes, Device device) {
  blocks_.reserve(blocks_.size() + 1);
  auto size = std::max<std::int64_t>(static_cast<std::int64_t>(bytes), 1);
  dlpack::Tensor prototype;
  prototype.device = {device.kind == DeviceKind::cpu ? dlpack::kCpu : dlpack::kCuda, device.index};
  prototype.dtype = nb::dtype<std::uint8_t>();
  prototype.ndim = 1;
  prototype.shape = &size;

  std::string failure;
  const auto report = [](void* state, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(state) = message;
  };
  dlpack::OwnedTensor* block = nullptr;
  if (torch().exchange->allocate(&prototype, &block, &failure, report) != 0) {
    const nb::gil_scoped_acquire locked;
    const nb::object error = nb::module_::import_("torch").attr("OutOfMemoryError");
    PyErr_SetString(error.ptr(), failure.c_str());
    throw nb::python_error();
  }
  blocks_.push_back(block);
  return block->tensor.data;
}

void TorchResources::release(void* block, Device /*device*/) noexcept {
  const auto holds = [&](const dlpack::OwnedTensor* owned) { return owned->tensor.data == block; };
  const auto found = std::find_if(blocks_.begin(), blocks_.end(), holds);
  (*found)->release(*found);
  blocks_.erase(found);
}

void bind_torch(nb::module_& module) {
  module.def("plain_requires_grad", &plain_requires_grad);
  module.def("prepare_pages", [](const nb::tuple& tensors) {
    for (const nb::handle tensor : tensors) {
      if (!tensor.is_none()) prepare_pages(tensor);
    }
  });
}

}  // namespace attention_grid::python
