// The host version of src/backend/cuda/ptx/wgmma.h. Each warp computes its own 16 rows. A product
// reads shared memory when it starts, checks when it is waited for that nothing there has changed,
// and only then delivers. Meanwhile its registers, of results and of the left operand, hold NaN, so
// that a read gives a wrong result, and a write is a fault.
#pragma once

#include <deque>

#include "backend/cuda/ptx/numbers.h"
#include "backend/cuda/ptx/tma.h"

namespace attention_grid::cuda::ptx {

/// A register of a running product, and its value.
struct LentRegister {
  static constexpr uint32_t kInUse = 0xFFFEFFFE;  ///< NaN as a float and as a pair of halves.

  uint32_t* address;
  uint32_t value;
};

struct PendingProduct {
  std::array<float*, 32> results{};
  std::array<const uint32_t*, 32> left_registers{};
  std::vector<LentRegister> lent;
  int columns = 0;
  bool adds = false;
  int group = 0;
  std::vector<PendingCopy> reads;
  std::array<std::array<float, 128>, 16> values{};

  /// Entries [first, first + count) of an operand, as [term][entry].
  template <DType kType>
  auto read(uint64_t descriptor, bool across, int first, int count) {
    if (descriptor >> 62 != 1) host::fault("a descriptor does not ask for the 128-byte swizzle");
    const auto field = [&](int bit) {
      return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) * 16;
    };
    std::array<std::array<float, 128>, 16> operand{};
    for (int chunk = 0; chunk < 2 * count; ++chunk) {
      const int row = across ? chunk % 16 : first + chunk / 2;
      const int column = across ? first + chunk / 16 * 8 : chunk % 2 * 8;
      PendingCopy& read = reads.emplace_back();
      read.to = swizzled(field(0) + column / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 +
                         column % 64 * 2);
      proxies::async_access(read.to, Use::read);
      std::memcpy(read.bytes.data(), host::running.shared + read.to, 16);
      const auto elements = std::bit_cast<std::array<uint16_t, 8>>(read.bytes);
      for (int i = 0; i < 8; ++i) {
        (across ? operand[row][column - first + i] : operand[column + i][row - first]) =
            widen<kType>(elements[i]);
      }
    }
    return operand;
  }

  /// Takes those registers that no earlier product of its group has taken.
  void take_registers() {
    const auto take = [&](const void* first, int count) {
      auto* registers = static_cast<uint32_t*>(const_cast<void*>(first));
      for (int i = 0; registers != nullptr && i < count; ++i) {
        if (registers[i] == LentRegister::kInUse) continue;
        lent.push_back({registers + i, std::exchange(registers[i], LentRegister::kInUse)});
      }
    };
    for (const float* own : results) take(own, columns / 2);
    for (const uint32_t* own : left_registers) take(own, 4);
  }

  void deliver() const {
    for (const auto [address, value] : lent) {
      if (std::exchange(*address, value) != LentRegister::kInUse) {
        host::fault("a register was written while its product ran");
      }
    }
    for (const PendingCopy& read : reads) {
      if (std::memcmp(read.bytes.data(), host::running.shared + read.to, 16) != 0) {
        host::fault("an operand changed while its product ran");
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < columns / 2; ++i) {
        const float value = values[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
        results[lane][i] = adds ? results[lane][i] + value : value;
      }
    }
  }
};

struct ProductQueue {
  std::deque<PendingProduct> products;
  int groups = 0;
};

inline ProductQueue& own_products() {
  static std::array<ProductQueue, 32> queues;
  return queues[threadIdx.x / 32];
}

template <DType kType, int kN, bool kAdd, bool kAcrossA, bool kAcrossB>
struct Product {
  float* d;
  const uint32_t* registers;
  uint64_t a;
  uint64_t b;

  template <class Lanes>
  static void run(const Lanes& lanes) {
    PendingProduct& product = own_products().products.emplace_back();
    product.columns = kN;
    product.adds = kAdd;
    product.group = own_products().groups;
    const bool in_registers = lanes(0).registers != nullptr;
    const int first = static_cast<int>(threadIdx.x / 32 % 4 * 16);
    auto left = product.read<kType>(in_registers ? lanes(0).b : lanes(0).a, kAcrossA, first,
                                    in_registers ? 0 : 16);
    const auto right = product.read<kType>(lanes(0).b, kAcrossB, 0, kN);
    for (int lane = 0; lane < 32; ++lane) {
      product.results[lane] = lanes(lane).d;
      product.left_registers[lane] = lanes(lane).registers;
      for (int i = 0; in_registers && i < 8; ++i) {
        left[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] =
            widen<kType>(static_cast<uint16_t>(lanes(lane).registers[i / 2] >> i % 2 * 16));
      }
    }
    for (int row = 0; row < 16; ++row) {
      for (int term = 0; term < 16; ++term) {
        for (int n = 0; n < kN; ++n) product.values[row][n] += left[term][row] * right[term][n];
      }
    }
  }
};

template <DType kType, int kN, bool kAdd, bool kAcrossA, bool kAcrossB>
void wgmma(float* d, uint64_t a, uint64_t b) {
  Product<kType, kN, kAdd, kAcrossA, kAcrossB> product{d, nullptr, a, b};
  host::meet_warp(product);
}

template <DType kType, int kN, bool kAdd, bool kAcrossB>
void wgmma(float* d, const uint32_t* a, uint64_t b) {
  Product<kType, kN, kAdd, false, kAcrossB> product{d, a, 0, b};
  host::meet_warp(product);
}

inline void wgmma_fence() {}

struct Commit {
  template <class Lanes>
  static void run(const Lanes& /*lanes*/) {
    auto& [products, groups] = own_products();
    for (PendingProduct& product : products) {
      if (product.group == groups) product.take_registers();
    }
    ++groups;
  }
};

inline void wgmma_commit() {
  Commit commit;
  host::meet_warp(commit);
}

template <int kPending>
void wgmma_wait() {
  host::wait_as_warp([] { return true; });
  auto& [products, groups] = own_products();
  for (; !products.empty() && products.front().group < groups - kPending; products.pop_front()) {
    products.front().deliver();
  }
}

template <class Registers>
void pin(Registers& /*values*/) {}

inline void store_matrices(uint32_t row, const uint32_t* from) {
  const auto rows = values_of_all_lanes(row);
  proxies::generic_access(row, Use::write);
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::memcpy(
        host::running.shared + rows[8 * matrix + lane() / 4] + lane() % 4 * sizeof(uint32_t),
        from + matrix, sizeof(uint32_t));
  }
}

template <int kCount>
void shrink_registers() {}

template <int kCount>
void grow_registers() {}

}  // namespace attention_grid::cuda::ptx
