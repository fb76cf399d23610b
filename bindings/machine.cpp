#include "attention_grid/machine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <numeric>
#include <stdexcept>
#include <utility>

#include "core/task_log.h"
#include "module.h"
#include "reader.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

DType dtype_named(const std::string& name) {
  for (const DType dtype : {DType::f32, DType::f64, DType::bf16, DType::f16}) {
    if (name == name_of(dtype)) return dtype;
  }
  throw std::invalid_argument(
      "probe_multiply_add: dtype must be float32, float64, bfloat16 or float16, got " + name);
}

/// The sum of `probe(worker, workers)` over the threads that the ops run on.
template <class Probe>
double on_each_thread(const Probe& probe) {
  struct State {
    const Probe& probe;
    std::vector<double> results;
  } state{probe, {}};
  launch({}, [&](const Context& context) {
    const int workers = context.executor->concurrency();
    state.results.resize(workers);
    const auto task = [](void* shared, int worker) {
      auto& [run, results] = *static_cast<State*>(shared);
      results[worker] = run(worker, static_cast<std::int64_t>(results.size()));
    };
    context.executor->run(workers, task, &state);
  });
  return std::accumulate(state.results.begin(), state.results.end(), 0.0);
}

double probe_multiply_add(const std::string& name, std::int64_t rounds) {
  const DType dtype = dtype_named(name);
  current_isa();  // Throws here, and not in a worker, if the environment names a wrong one.
  return on_each_thread([=](int, std::int64_t) { return probes::multiply_add(dtype, rounds); });
}

double probe_read(const nb::ndarray<const float, nb::c_contig, nb::device::cpu>& data) {
  const auto size = static_cast<std::int64_t>(data.size());
  current_isa();
  return on_each_thread([&](int worker, std::int64_t workers) {
    const std::int64_t begin = size * worker / workers;
    return probes::read(data.data() + begin, size * (worker + 1) / workers - begin);
  });
}

/// The result of `call()`, and the seconds that the ops in it took to run `repeats` times each.
nb::tuple time_ops(const nb::callable& call, int repeats) {
  if (repeats < 1) {
    throw std::invalid_argument("time_ops: repeats must be positive, got " +
                                std::to_string(repeats));
  }
  struct Running : OpClock {
    OpClock* outer = std::exchange(running, this);
    ~Running() { running = outer; }
  } clock;
  clock.repeats = repeats;
  const nb::object result = call();
  return nb::make_tuple(result, clock.elapsed.count());
}

/// The `seconds` and `loops` of a TaskLog of the ops in `call()`.
nb::tuple time_tasks(const nb::callable& call, int workers) {
  struct Current : TaskLog {
    TaskLog* outer = std::exchange(current, this);
    ~Current() { current = outer; }
  } log;
  log.workers = workers;
  call();
  return nb::make_tuple(log.seconds, log.loops);
}

}  // namespace

void bind_machine(nb::module_& module) {
  module.def("available_isas", &available_isas, "The instruction sets that this processor runs.");
  module.def("current_isa", &current_isa, "The instruction set that the CPU kernels use.");
  module.def("use_isa", &use_isa, nb::arg("name"), "Makes the CPU kernels use an available one.");
  module.def("built_with_cuda", &built_with_cuda, "Whether this build has the CUDA kernels.");
  module.def("probe_multiply_add", &probe_multiply_add, nb::arg("dtype"), nb::arg("rounds"));
  module.def("probe_read", &probe_read, nb::arg("data").noconvert());
  module.def("time_ops", &time_ops, nb::arg("call"), nb::arg("repeats"));
  module.def("time_tasks", &time_tasks, nb::arg("call"), nb::arg("workers"));
}

}  // namespace attention_grid::python
