// Chooses the instruction set at run time.
#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "attention_grid/machine.h"
#include "backend/cpu/kernels.h"

#define AG_DECLARE_TARGET(name) \
  namespace name {              \
  extern const Kernels kernels; \
  }

namespace attention_grid {
namespace cpu {

AG_DECLARE_TARGET(baseline)
AG_DECLARE_TARGET(baseline_f64)
#if defined(__x86_64__)
AG_DECLARE_TARGET(avx2)
AG_DECLARE_TARGET(avx2_f64)
AG_DECLARE_TARGET(avx512)
AG_DECLARE_TARGET(avx512_bf16)
#elif defined(__aarch64__)
AG_DECLARE_TARGET(neon)
AG_DECLARE_TARGET(neon_f64)
#endif

namespace {

struct Isa {
  const char* name;
  const Kernels* f32;  // Also for f16.
  const Kernels* bf16;
  const Kernels* f64;
};

/// The fastest comes first.
std::vector<Isa> detect() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      isas.push_back({"avx512", &avx512::kernels, &avx512::kernels, &avx2_f64::kernels});
      if (__builtin_cpu_supports("avx512bf16")) {
        // The bf16 dot product has twice the rate of fp32 on AMD, and half of it on Intel.
        isas.insert(__builtin_cpu_is("amd") ? isas.begin() : isas.end(),
                    {"avx512_bf16", &avx512::kernels, &avx512_bf16::kernels, &avx2_f64::kernels});
      }
    }
    isas.push_back({"avx2", &avx2::kernels, &avx2::kernels, &avx2_f64::kernels});
  }
#elif defined(__aarch64__)
  isas.push_back({"neon", &neon::kernels, &neon::kernels, &neon_f64::kernels});
#endif
  isas.push_back({"baseline", &baseline::kernels, &baseline::kernels, &baseline_f64::kernels});
  return isas;
}

const std::vector<Isa>& available() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Isa& find(std::string_view name, const char* source) {
  std::string names;
  for (const Isa& isa : available()) {
    if (name == isa.name) return isa;
    names += (names.empty() ? "" : ", ") + std::string(isa.name);
  }
  throw std::invalid_argument(std::string(source) + ": got the instruction set '" +
                              std::string(name) +
                              "', expected one that this processor runs: " + names);
}

std::atomic<const Isa*> chosen = nullptr;

const Isa& current() {
  if (chosen == nullptr) {
    const char* forced = std::getenv("ATTENTIONGRID_ISA");  // NOLINT(concurrency-mt-unsafe)
    chosen =
        forced == nullptr || *forced == 0 ? available().data() : &find(forced, "ATTENTIONGRID_ISA");
  }
  return *chosen;
}

}  // namespace

const Kernels& kernels_for(DType dtype) {
  const Isa& isa = current();
  if (dtype == DType::f64) return *isa.f64;
  return dtype == DType::bf16 ? *isa.bf16 : *isa.f32;
}

}  // namespace cpu

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Isa& isa : cpu::available()) names.emplace_back(isa.name);
  return names;
}

std::string current_isa() { return cpu::current().name; }

void use_isa(std::string_view name) { cpu::chosen = &cpu::find(name, "use_isa"); }

}  // namespace attention_grid
