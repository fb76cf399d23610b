// Holds the model against the real instructions, on a processor that has them.
#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace attention_grid::cpu {
namespace modelled {
void apply_instructions(const std::uint32_t* from, std::uint32_t* to);
}
namespace real {
void apply_instructions(const std::uint32_t* from, std::uint32_t* to);
}

TEST(Model, GivesTheBitsOfTheRealInstructions) {
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vnni")) GTEST_SKIP();
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    // Both halves are bf16 below 2, or in every other round of like size, so that sums round.
    std::vector<std::uint32_t> inputs(3 * 16), expected(32 * 16), actual(32 * 16);
    for (std::uint32_t& bits : inputs) bits = (random() & 0xBFFFBFFF) | round % 2 * 0x3E003E00;
    real::apply_instructions(inputs.data(), expected.data());
    modelled::apply_instructions(inputs.data(), actual.data());
    for (std::size_t i = 0; i < actual.size(); ++i) {
      ASSERT_EQ(actual[i], expected[i]) << "instruction " << i / 16 << " in round " << round;
    }
  }
}

}  // namespace attention_grid::cpu
