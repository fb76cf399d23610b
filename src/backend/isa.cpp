#include "backend/isa.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "attention_grid/machine.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace attention_grid {
namespace {

std::string name_of(Isa isa) {
  constexpr const char* kNames[] = {"baseline",    "avx2", "avx512",
                                    "avx512_bf16", "neon", "neon_bf16"};
  return kNames[static_cast<int>(isa)];
}

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      isas.push_back(Isa::avx512);
      if (__builtin_cpu_supports("avx512bf16")) {
        // The bf16 dot product has twice the rate of fp32 on AMD, and half of it on Intel.
        isas.insert(__builtin_cpu_is("amd") ? isas.begin() : isas.end(), Isa::avx512_bf16);
      }
    }
    isas.push_back(Isa::avx2);
  }
#elif defined(__aarch64__)
  isas.push_back(Isa::neon);
#ifdef __linux__
  if ((getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0) {
    // By published rates, BFDOT is twice as fast as fp32 on Arm's own cores, and slower on Apple's.
    constexpr uint64_t kApple = 0x61;
    uint64_t id = 0;
    if ((getauxval(AT_HWCAP) & HWCAP_CPUID) != 0) asm volatile("mrs %0, midr_el1" : "=r"(id));
    isas.insert((id >> 24 & 0xFF) == kApple ? isas.end() : isas.begin(), Isa::neon_bf16);
  }
#endif
#endif
  isas.push_back(Isa::baseline);
  return isas;
}

const Isa& find(std::string_view name, const char* source) {
  std::string names;
  for (const Isa& isa : supported_isas()) {
    if (name == name_of(isa)) return isa;
    names += (names.empty() ? "" : ", ") + name_of(isa);
  }
  throw std::invalid_argument(std::string(source) + ": got the instruction set '" +
                              std::string(name) +
                              "', expected one that this processor runs: " + names);
}

std::atomic<const Isa*> chosen = nullptr;

}  // namespace

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

Isa initial_isa() {
  static const Isa isa = [] {
    const char* forced = std::getenv("ATTENTIONGRID_ISA");  // NOLINT(concurrency-mt-unsafe)
    return forced == nullptr || *forced == 0 ? supported_isas()[0]
                                             : find(forced, "ATTENTIONGRID_ISA");
  }();
  return isa;
}

Isa selected_isa() {
  const Isa* isa = chosen;
  return isa != nullptr ? *isa : initial_isa();
}

std::vector<std::string> available_isas() {
  std::vector<std::string> names(supported_isas().size());
  std::ranges::transform(supported_isas(), names.begin(), name_of);
  return names;
}

std::string current_isa() { return name_of(selected_isa()); }

void use_isa(std::string_view name) { chosen = &find(name, "use_isa"); }

}  // namespace attention_grid
