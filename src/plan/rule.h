// One checked rule of a pattern, and what it means.
//
// Most rules factor into a test of the query, a test of the key and a range of key rows. The
// planner turns those into index maps and spans; bits() is the whole definition.
#pragma once

#include "plan/axis.h"
#include "plan/bits.h"

namespace attention_grid {

struct Query {
  int64_t b;
  int64_t h;
  int32_t row;
  int32_t position;
};

/// Tensors with one entry for each token run along their column axis.
struct Rule {
  enum class Kind : uint8_t {
    band,       ///< Numbers: left, right.
    prefix,     ///< Numbers: length. Or first: lengths.
    ragged,     ///< Numbers: left, right. First: offsets of query rows. Second: of keys.
    intervals,  ///< First: where the keys of each query row begin. Second: where they end.
    packed,     ///< First: offsets.
    dilated,    ///< Numbers: segment size, rate. First: origins, optional.
    keep,       ///< First: flags of query rows. Second: flags of keys. Either is optional.
    buckets,    ///< First: ids of query rows. Second: ids of keys.
    documents,  ///< First: ids of positions. Second: the same.
    global,     ///< First: flags of positions and keys.
    blocks,     ///< Numbers: block size. First: layout.
    mask,       ///< First: mask.
    selected,   ///< Numbers: block size, K, a Listing. First: indices.
    axis,       ///< One axis of a neighbourhood. Numbers: those of WindowAxis, in its order.
  };

  /// How `selected` holds a row: in any order, in rising order, or as a bit for each key.
  enum Listing : int32_t { kAsGiven, kRising, kMarked };

  Kind kind = Kind::band;
  int32_t keys = 0;
  int32_t numbers[6] = {};
  Strided first;
  Strided second;
  int32_t offset_count = 0;

  /// If not 0, an `axis` keeps only the part of its window in the first (1) or second (2) strip.
  int32_t half = 0;

  AG_INLINE WindowAxis axis() const {
    return {numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5] != 0};
  }

  /// Whether range() says everything.
  AG_INLINE bool is_interval() const { return kind <= Kind::packed; }

  /// Whether it asks for equal ids.
  AG_INLINE bool is_group() const { return kind == Kind::buckets || kind == Kind::documents; }

  /// The keys outside are hidden. Except in `intervals`, neither end falls as the position rises.
  AG_INLINE Span range(const Query& query) const {
    switch (kind) {
      case Kind::band:
        return {query.position - numbers[0], query.position + numbers[1] + 1};
      case Kind::prefix:
        return {0, prefix_length(query.b)};
      case Kind::ragged:
        return ragged_range(query);
      case Kind::intervals:
        return {entry(first, query.b, query.h, query.row, keys),
                entry(second, query.b, query.h, query.row, keys)};
      case Kind::packed:
        return sequence(first, query.b, offsets_passed(query.b, query.position, keys));
      case Kind::dilated:
        return segment_range(query);
      default:
        return {0, keys};
    }
  }

  AG_INLINE bool admits(const Query& query) const {
    switch (kind) {
      case Kind::dilated:
        return selects(query.b, query.h, query.position);
      case Kind::keep:
        return !first || first.flag(query.b, query.h, 0, query.row);
      case Kind::documents:
      case Kind::axis:
        return Span{0, keys}.holds(query.position);
      case Kind::blocks:
        return query.position >= 0;
      default:
        return true;
    }
  }

  AG_INLINE bool admits_key(int64_t b, int64_t h, int32_t key) const {
    if (kind == Kind::keep) return !second || second.flag(b, h, 0, key);
    return kind != Kind::dilated || selects(b, h, key);
  }

  /// For a group that admits the query.
  AG_INLINE int64_t query_id(const Query& query) const {
    return first.integer(query.b, query.h, 0, kind == Kind::documents ? query.position : query.row);
  }

  AG_INLINE int64_t key_id(int64_t b, int64_t h, int32_t key) const {
    return second.integer(b, h, 0, key);
  }

  AG_INLINE int32_t prefix_length(int64_t b) const {
    return first ? entry(first, b, 0, 0, keys) : numbers[0];
  }

  AG_INLINE bool is_global(int64_t b, int32_t position) const {
    return kind == Kind::global && Span{0, keys}.holds(position) && first.flag(b, 0, 0, position);
  }

  /// Which of 1 to 64 neighbouring key rows the query sees.
  AG_INLINE uint64_t bits(const Query& query, Span run) const {
    if (kind == Kind::mask) return flag_bits(first, query.b, query.h, query.row, run);
    const uint64_t inside = admits(query) ? span_bits(range(query), run) : 0;
    if (inside == 0 || is_interval()) return inside;
    switch (kind) {
      case Kind::keep:
        return second ? flag_bits(second, query.b, query.h, 0, run) : inside;
      case Kind::global:
        return is_global(query.b, query.position) ? inside : flag_bits(first, query.b, 0, 0, run);
      case Kind::dilated:
        return selected_bits(query, run);
      case Kind::blocks:
        return block_bits(query, run);
      case Kind::selected:
        return numbers[2] == kMarked ? marked_bits(query, run) & inside : listed_bits(query, run);
      case Kind::axis:
        return axis().bits(query.position, half, run);
      default:
        return equal_id_bits(query, run);
    }
  }

 private:
  // An entry that counts tokens. On a device it has not been checked.
  AG_INLINE static int32_t entry(const Strided& counts, int64_t b, int64_t h, int32_t index,
                                 int32_t most) {
    return static_cast<int32_t>(clamped<int64_t>(counts.integer(b, h, 0, index), 0, most));
  }

  // How many of the offsets in `first` lie at or before `token`.
  AG_INLINE int32_t offsets_passed(int64_t b, int32_t token, int32_t most) const {
    return first_where({0, offset_count},
                       [&](int32_t index) { return entry(first, b, 0, index, most) > token; });
  }

  // The keys of the sequence that ends at offset number `passed`. None lie outside the offsets.
  AG_INLINE Span sequence(const Strided& offsets, int64_t b, int32_t passed) const {
    if (passed == 0) return {};
    if (passed == offset_count) return {keys, keys};
    return {entry(offsets, b, 0, passed - 1, keys), entry(offsets, b, 0, passed, keys)};
  }

  AG_INLINE Span ragged_range(const Query& query) const {
    const int32_t passed = offsets_passed(query.b, query.row, kMaxLength);
    const Span own = sequence(second, query.b, passed);
    if (own.empty()) return own;
    const int32_t at = own.end - (entry(first, query.b, 0, passed, kMaxLength) - query.row);
    return {clamped(at - numbers[0], own.begin, own.end),
            clamped(at + numbers[1] + 1, own.begin, own.end)};
  }

  AG_INLINE int32_t origin(int64_t b) const { return first ? entry(first, b, 0, 0, keys) : 0; }

  AG_INLINE Span segment_range(const Query& query) const {
    const int32_t offset = query.position - origin(query.b);
    if (offset < 0) return {};
    const int32_t begin = query.position - offset % numbers[0];
    return {begin, begin + numbers[0]};
  }

  AG_INLINE bool selects(int64_t b, int64_t h, int32_t position) const {
    const int32_t offset = position - origin(b);
    return offset >= 0 && offset % numbers[0] % numbers[1] == static_cast<int32_t>(h) % numbers[1];
  }

  // Within its segment, a selected query sees the keys at a multiple of the rate from it.
  AG_INLINE uint64_t selected_bits(const Query& query, Span run) const {
    const Span inside = overlap(segment_range(query), run);
    const int32_t rate = numbers[1];
    uint64_t bits = 0;
    for (int32_t key = inside.begin + ((query.position - inside.begin) % rate + rate) % rate;
         key < inside.end; key += rate) {
      bits |= uint64_t{1} << (key - run.begin);
    }
    return bits;
  }

  AG_INLINE uint64_t block_bits(const Query& query, Span run) const {
    const int32_t size = numbers[0];
    uint64_t bits = 0;
    for (int32_t block = run.begin / size; block * size < run.end; ++block) {
      if (first.flag(query.b, query.h, query.position / size, block)) {
        bits |= span_bits({block * size, (block + 1) * size}, run);
      }
    }
    return bits;
  }

  AG_INLINE uint64_t listed_bits(const Query& query, Span run) const {
    const int32_t size = numbers[0];
    const Span wanted{run.begin / size, (run.end - 1) / size + 1};
    const auto at = [&](int32_t i) { return first.integer(query.b, query.h, query.row, i); };
    const bool rises = numbers[2] == kRising;
    int32_t i =
        rises ? first_where({0, numbers[1]}, [&](int32_t j) { return at(j) >= wanted.begin; }) : 0;
    uint64_t bits = 0;
    for (; i < numbers[1] && !(rises && at(i) >= wanted.end); ++i) {
      if (at(i) < wanted.begin || at(i) >= wanted.end) continue;
      const int32_t begin = static_cast<int32_t>(at(i)) * size;
      bits |= span_bits({begin, begin + size}, run);
    }
    return bits;
  }

  // Of the 64 keys from the first of the run. A row ends with a spare word.
  AG_INLINE uint64_t marked_bits(const Query& query, Span run) const {
    const auto* words = first.at<uint64_t>(query.b, query.h, query.row, run.begin / 64);
    const int32_t shift = run.begin % 64;
    return words[0] >> shift | words[1] << 1 << (63 - shift);
  }

  AG_INLINE uint64_t equal_id_bits(const Query& query, Span run) const {
    const int64_t id = query_id(query);
    uint64_t bits = 0;
    for (int32_t key = run.begin; key < run.end; ++key) {
      bits |= uint64_t{key_id(query.b, query.h, key) == id} << (key - run.begin);
    }
    return bits;
  }
};

/// The most rules in one branch of a pattern: they travel in a CUDA kernel's 4 KB of parameters.
inline constexpr int kMaxRules = 24;

}  // namespace attention_grid
