// Threads that work on one row together: a block on a GPU, and a single thread on the CPU.
//
//   class Team {
//     int32_t member() const;  // Within [0, size()).
//     int32_t size() const;
//
//     // All members make these calls together, and then see what each wrote before.
//     void sync() const;
//     // `join` is associative, and `none` is its identity. T has at most kMostTeamBytes.
//     template <class T, class Join>
//     Scanned<T> scan(T own, T none, const Join& join) const;
//   };
#pragma once

#include "core/portable.h"

namespace attention_grid {

inline constexpr int kMostTeamBytes = 32;

template <class T>
struct Scanned {
  T before;  ///< Of the members before this one.
  T total;
};

struct TeamOfOne {
  AG_INLINE static int32_t member() { return 0; }
  AG_INLINE static int32_t size() { return 1; }
  AG_INLINE static void sync() {}

  template <class T, class Join>
  AG_INLINE static Scanned<T> scan(T own, T none, const Join& /*join*/) {
    return {none, own};
  }
};

/// Calls `visit(i)` for this member's part of [begin, end). Neighbours take neighbouring indices.
template <class Team, class Visit>
AG_INLINE void in_turns(const Team& team, int32_t begin, int32_t end, const Visit& visit) {
  for (int32_t i = begin + team.member(); i < end; i += team.size()) visit(i);
}

/// Where the run of `member` starts, when `count` items are cut into one run for each member.
template <class Team>
AG_INLINE int32_t run_start(const Team& team, int32_t member, int32_t count) {
  return lesser(member * ceil_div(count, team.size()), count);
}

template <class Team, class T>
AG_INLINE T team_sum(const Team& team, T own) {
  return team.scan(own, T{0}, [](T a, T b) { return a + b; }).total;
}

/// Finds the first column in which each sequence of an optional mask is true, or 0 if none is.
struct FindOrigin {
  Strided mask;
  int32_t length;
  int32_t* origins;

  template <class Team>
  AG_INLINE void operator()(const Team& team, int64_t b) const {
    int32_t own = team.member();
    while (mask && own < length && !mask.flag(b, 0, 0, own)) own += team.size();
    const int32_t first =
        team.scan(own, length, [](int32_t x, int32_t y) { return lesser(x, y); }).total;
    if (team.member() == 0) origins[b] = first < length ? first : 0;
  }
};

}  // namespace attention_grid
