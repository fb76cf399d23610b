#include "plans.h"

#include <pthread.h>

#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "module.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

// Neither of these is ever destroyed: ops may run and tensors die while the process exits.
PlanCache* cache = nullptr;

struct Owner {
  nb::object reference;  ///< A weak one to the storage, which calls release_plans.
  void* memory = nullptr;
  std::size_t bytes = 0;
};

// By the address of the storage's Python object, which lives as long as the storage does. The GIL
// guards it.
std::unordered_map<void*, Owner>& owners() {
  static auto* owners = new std::unordered_map<void*, Owner>;
  return *owners;
}

using Storages = std::vector<nb::object>;

// Those of the outermost Step of this thread. A thread that ends holds no GIL to release them with.
thread_local std::weak_ptr<Storages> held;

// A model's step keeps alive the storages that its plans were built from, so that a plan outlives
// the layer that made a mask for itself. Steps may nest. One also ends when it is destroyed, since
// an interrupt can come before `__exit__`.
struct Step {
  Step() : storages(held.lock()) {
    if (!storages) held = storages = std::make_shared<Storages>();
  }

  std::shared_ptr<Storages> storages;
};

PyObject* release_plans(PyObject* address, PyObject* /*reference*/) {
  const auto owner = owners().extract(PyLong_AsVoidPtr(address));
  if (owner) cache->release(owner.mapped().memory, owner.mapped().bytes);
  Py_RETURN_NONE;
}

// A child of fork() starts afresh, since another thread may have held the mutex.
void start_in_child() { cache = new PlanCache(cache->max_bytes()); }

}  // namespace

PlanCache& shared_plans() { return *cache; }

void tie_plans_to(const nb::tuple& tensors) {
  // Not a function of nanobind's, which would report it as leaked if the storage outlived Python.
  static PyMethodDef callback = {"release_plans", release_plans, METH_O, nullptr};
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) continue;
    const auto code = static_cast<nb::dlpack::dtype_code>(Description(tensor).tensor().dtype.code);
    if (code != nb::dlpack::dtype_code::Bool && code != nb::dlpack::dtype_code::Int) continue;
    const nb::object storage = tensor.attr("untyped_storage")();
    Owner owner{{},
                PyLong_AsVoidPtr(storage.attr("data_ptr")().ptr()),
                nb::cast<std::size_t>(storage.attr("nbytes")())};
    const nb::object address = checked(PyLong_FromVoidPtr(storage.ptr()));
    owner.reference = nb::weakref(storage, checked(PyCFunction_New(&callback, address.ptr())));
    owners()[storage.ptr()] = std::move(owner);
    if (const auto storages = held.lock()) storages->push_back(storage);
  }
}

void bind_plans(nb::module_& module) {
  cache = new PlanCache;
  pthread_atfork(nullptr, nullptr, start_in_child);
  module.def("plan_cache_info", [] {
    const PlanCache::Info info = cache->info();
    return nb::make_tuple(info.built, info.reused, info.plans, info.bytes, cache->max_bytes());
  });
  nb::class_<Step>(module, "Step")
      .def(nb::init())
      .def("__enter__", [](Step& /*step*/) {})
      .def("__exit__", [](Step& step, const nb::args& /*exception*/) { step.storages.reset(); });
  module.def("set_plan_cache_limit", [](std::size_t bytes) { cache->set_max_bytes(bytes); });
}

}  // namespace attention_grid::python
