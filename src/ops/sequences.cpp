#include "ops/sequences.h"

#include "plan/plan.h"

namespace attention_grid {

Sequences check_sequences(const char* name, int64_t batch, int64_t length, const View& key_mask,
                          const View& offsets, const Checker& check) {
  Sequences s;
  if (batch > kMaxLength || length > kMaxLength) {
    check.fail(name, "have at most " + std::to_string(kMaxLength) + " sequences and tokens",
               std::to_string(batch) + " of " + std::to_string(length));
  }
  s.batch = batch;
  s.longest = s.length = static_cast<int32_t>(length);
  s.has_gaps = key_mask || offsets;
  if (key_mask) {
    s.key_mask = check.broadcast("key_mask", key_mask, kBoolean,
                                 {Axis::batch(batch), Axis::row("N", length)});
  }
  if (!offsets) return s;
  s.offsets = check.input("offsets", offsets, kIntegers, {Axis::row("S+1")});
  s.per_row = check.within("the size of offsets", offsets.shape[0], 1, kMaxLength) - 1;
  check.rows("the number of sequences", {s.batch, s.per_row});
  if (!check.on_host()) return s;

  s.longest = 0;
  int64_t last = 0;
  for (int32_t place = 0; place <= s.per_row; ++place) {
    const int64_t offset = s.offsets.integer(0, 0, place);
    if (offset < last || offset > length) {
      check.fail("offsets", "never fall, and lie between 0 and N=" + std::to_string(length),
                 std::to_string(offset) + " at index " + std::to_string(place));
    }
    if (place > 0) s.longest = greater(s.longest, static_cast<int32_t>(offset - last));
    last = offset;
  }
  s.has_gaps = key_mask || s.offsets.integer(0, 0, 0) > 0 || last < length;
  return s;
}

}  // namespace attention_grid
