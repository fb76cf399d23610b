#include "torch.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/huge_pages.h"
#include "core/portable.h"
#include "core/task_log.h"
#include "host_scratch.h"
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
  nb::handle data_ptr;
  nb::handle new_empty_strided;
  nb::handle dtype_keyword;
  nb::handle dtypes[static_cast<int>(DType::i8) + 1];
};

// Private functions of PyTorch, which ops/internals.py names and hands over.
struct Internals {
  nb::object empty_on_cpu;
  nb::object allows_tf32;
  nb::object increment_versions;
};

Internals& internals() {
  static auto* internals = new Internals;  // Never destroyed, since Python may have ended by then.
  return *internals;
}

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
  torch.data_ptr = keep(torch.tensor_type.attr("data_ptr"));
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

// For a new, dense tensor.
void prepare_pages(const View& view) {
  auto bytes = static_cast<std::size_t>(size_of(view.dtype));
  for (int axis = 0; axis < view.rank; ++axis) bytes *= view.shape[axis];
  if (view && view.device.kind == DeviceKind::cpu) prefer_huge_pages(view.data, bytes);
}

nb::tuple as_tuple(const std::int64_t* numbers, int count) {
  auto items = nb::steal<nb::tuple>(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    NB_TUPLE_SET_ITEM(items.ptr(), i, nb::int_(numbers[i]).release().ptr());
  }
  return items;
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

bool allows_tf32() { return internals().allows_tf32().is(Py_True); }

void increment_versions(const nb::list& tensors) { internals().increment_versions(tensors); }

Description::Description(nb::handle tensor) {
  const dlpack::Exchange& exchange = *torch().exchange;
  is_valid_ = (exchange.describe != nullptr ? exchange.describe(tensor.ptr(), &borrowed_)
                                            : exchange.share(tensor.ptr(), &owned_)) == 0;
}

Description::~Description() {
  if (owned_ != nullptr && owned_->release != nullptr) owned_->release(owned_);
}

// DLPack's own `allocate` gives row-major tensors only, whose storage cannot be resized or freed.
nb::object new_tensor(View& view, nb::handle neighbor) {
  const Torch& api = torch();
  const nb::tuple shape = as_tuple(view.shape, view.rank);
  const nb::tuple strides = as_tuple(view.strides, view.rank);
  PyObject* const arguments[] = {neighbor.ptr(), shape.ptr(), strides.ptr(),
                                 api.dtypes[static_cast<int>(view.dtype)].ptr()};
  nb::object tensor =
      checked(view.device.kind == DeviceKind::cpu
                  ? PyObject_Vectorcall(internals().empty_on_cpu.ptr(), arguments + 1, 3, nullptr)
                  : PyObject_VectorcallMethod(api.new_empty_strided.ptr(), arguments, 3,
                                              api.dtype_keyword.ptr()));
  view.data = PyLong_AsVoidPtr(api.data_ptr(tensor).ptr());
  prepare_pages(view);
  return tensor;
}

TorchResources::TorchResources(Device device) {
  static TorchExecutor executor;
  const Torch& api = torch();
  context_.executor = &executor;
  context_.plans = &shared_plans();
  if (device.kind == DeviceKind::cpu) {
    thread_local HostScratch scratch;
    scratch.fit(TaskLog::current != nullptr ? TaskLog::current->workers : executor.concurrency());
    context_.allocator = &scratch;
    return;
  }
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
  module.def("use_torch_internals", [](nb::object empty, nb::object tf32, nb::object increment) {
    internals() = {std::move(empty), std::move(tf32), std::move(increment)};
  });
  module.def("prepare_pages", [](const nb::tuple& tensors) {
    for (const nb::handle tensor : tensors) prepare_pages(read_tensor(tensor, "each tensor"));
  });
}

}  // namespace attention_grid::python
