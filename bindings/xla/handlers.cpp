// One XLA FFI handler for each platform, which runs any defined op. Handlers run without the GIL.

#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <stdexcept>

#include "core/huge_pages.h"
#include "module.h"
#include "plans.h"
#include "xla/invocation.h"
#include "xla/resources.h"
#include "xla/samples.h"

namespace attention_grid::python::xla {
namespace {

using Codes = ffi::Span<const std::int64_t>;

/// Calls `body(invocation, samples)`, and lets no exception into XLA.
template <class Body>
ffi::Error guarded(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view op,
                   Codes codes, std::int64_t rank, const Body& body) {
  try {
    const Invocation invocation(op, {codes.begin(), codes.size()});
    body(invocation, Samples(invocation, operands, results, rank));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return {ffi::ErrorCode::kInvalidArgument, error.what()};
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, std::string(op) + ": out of scratch memory"};
  } catch (const std::exception& error) {
    return {ffi::ErrorCode::kInternal, error.what()};
  } catch (...) {
    return {ffi::ErrorCode::kInternal, std::string(op) + ": an unknown exception"};
  }
}

/// Runs the samples in [begin, end), `together` at a time, each on its share of the threads.
void run_samples(const Invocation& invocation, const Samples& samples, ffi::ThreadPool& pool,
                 int threads, std::int64_t begin, std::int64_t end) {
  const int together = static_cast<int>(std::min<std::int64_t>(end - begin, threads));
  if (together == 0) return;
  PoolExecutor share(pool, (threads + together - 1) / together);
  std::atomic<std::int64_t> next = begin;
  std::vector<std::exception_ptr> errors(together);
  auto draw = [&](int worker) {
    try {
      for (std::int64_t sample = next++; sample < end; sample = next++) {
        invocation.run(samples.data(sample), {}, {.executor = &share, .plans = &shared_plans()});
      }
    } catch (...) {
      errors[worker] = std::current_exception();
    }
  };
  const Executor::Task task = [](void* state, int worker) {
    (*static_cast<decltype(draw)*>(state))(worker);
  };
  PoolExecutor(pool, together).run(together, task, &draw);
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

// Each thread takes whole samples while there are enough, and the last few are shared.
ffi::Error run_on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      std::string_view op, Codes codes, std::int64_t rank) {
  const int threads = std::max(1, static_cast<int>(pool.num_threads()));
  const auto body = [&](const Invocation& invocation, const Samples& samples) {
    for (std::size_t i = 0; i < results.size(); ++i) {
      ffi::Result<ffi::AnyBuffer> result = results.get<ffi::AnyBuffer>(i).value();
      prefer_huge_pages(result->untyped_data(), result->size_bytes());
    }
    const std::int64_t whole = samples.count() / threads * threads;
    run_samples(invocation, samples, pool, threads, 0, whole);
    run_samples(invocation, samples, pool, threads, whole, samples.count());
  };
  return guarded(operands, results, op, codes, rank, body);
}

ffi::Error run_on_cuda(void* stream, std::int32_t device, ffi::ScratchAllocator memory,
                       ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view op,
                       Codes codes, std::int64_t rank) {
  const auto body = [&](const Invocation& invocation, const Samples& samples) {
    DeviceScratch scratch(memory);
    const Context context = {.allocator = &scratch, .stream = stream, .deterministic = true};
    for (std::int64_t sample = 0; sample < samples.count(); ++sample) {
      invocation.run(samples.data(sample), {DeviceKind::cuda, device}, context);
    }
  };
  return guarded(operands, results, op, codes, rank, body);
}

template <class Binding>
auto with_call(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("op")
      .template Attr<Codes>("codes")
      .template Attr<std::int64_t>("rank");
}

XLA_FFI_DEFINE_HANDLER(kCpuHandler, run_on_cpu, with_call(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));
XLA_FFI_DEFINE_HANDLER(kCudaHandler, run_on_cuda,
                       with_call(ffi::Ffi::Bind()
                                     .Ctx<ffi::PlatformStream<void*>>()
                                     .Ctx<ffi::DeviceOrdinal>()
                                     .Ctx<ffi::ScratchAllocator>()));

}  // namespace
}  // namespace attention_grid::python::xla

void attention_grid::python::bind_xla(nanobind::module_& module) {
  module.attr("XLA_CPU_HANDLER") = nanobind::capsule(reinterpret_cast<void*>(xla::kCpuHandler));
  module.attr("XLA_CUDA_HANDLER") = nanobind::capsule(reinterpret_cast<void*>(xla::kCudaHandler));
}
