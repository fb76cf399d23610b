// Both pairings are one formula for each channel c:
//   out[c] = x[c] cos(a) + x[partner of c] sin(a),
// in which a is the pair's angle for its second channel, and minus that for its first.
#include "backend/backend.h"
#include "backend/cpu/simd/elements.h"
#include "backend/cpu/tile/rows.h"
#include "problem/rotary/rotation.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// The rows that are converted at a time, and the rows of a task.
constexpr int kTileRows = 16;
constexpr int kTaskRows = 512;

struct Channels {
  Phase steps[kMaxRotaryDim] = {};
  Real turns[kMaxRotaryDim] = {};        ///< The same steps, for a fraction of a position.
  Int partner_side[kMaxRotaryDim] = {};  ///< 1 if later, -1 if earlier, 0 if there is no partner.

  explicit Channels(const Rotation& r) {
    for (int32_t pair = 0; pair < r.pairs; ++pair) {
      const int32_t first = r.first_channel(pair);
      steps[first] = -r.steps[pair];
      steps[first + r.gap()] = r.steps[pair];
      turns[first + r.gap()] = turns_of<Real>(r.steps[pair]);
      turns[first] = -turns[first + r.gap()];
      partner_side[first] = 1;
      partner_side[first + r.gap()] = -1;
    }
  }
};

/// Rows are numbered by sequence, then position, then head, so that neighbours share their angles.
class Rotator {
 public:
  Rotator(const Rotation& r, const Channels& channels, int64_t first_row)
      : r_(r),
        channels_(channels),
        width_(static_cast<int>(r.extents.columns)),
        stride_(round_up(width_, kLanes)),
        whole_vectors_(r.x.column == 1 && r.out.column == 1 &&
                       (width_ - 2 * r.pairs) % kLanes == 0 &&
                       (r.interleaved ? width_ == stride_ : r.pairs >= kLanes)),
        b_(first_row / r.extents.heads / r.extents.rows),
        i_(first_row / r.extents.heads % r.extents.rows),
        h_(first_row % r.extents.heads) {}

  void rotate_next(int count) {
    int64_t sources[kTileRows];
    int64_t targets[kTileRows];
    Position<Real> positions[kTileRows];
    bool is_new[kTileRows];  // Whether the row is the first of its token here.
    for (int row = 0; row < count; ++row) {
      sources[row] = r_.x.offset(b_, h_, i_);
      targets[row] = r_.out.offset(b_, h_, i_);
      is_new[row] = h_ == 0 || row == 0;
      if (is_new[row]) positions[row] = r_.position<Real>(b_, i_);
      if (++h_ < r_.extents.heads) continue;
      h_ = 0;
      if (++i_ < r_.extents.rows) continue;
      i_ = 0;
      ++b_;
    }
    const Strided& x = r_.x;
    const Strided& out = r_.out;
    if (whole_vectors_) {
      with_element(x.dtype, [&]<class Element>(Element*) {
        for (int row = 0; row < count; ++row) {
          if (is_new[row]) find_angles(positions[row]);
          turn_vectors(static_cast<const Element*>(x.data) + sources[row],
                       static_cast<Element*>(out.data) + targets[row]);
        }
      });
      return;
    }
    // Lanes that are not selected read up to half a row before and after the tile.
    const Tile before{rows_ + stride_, stride_};
    const Tile after{before[kTileRows], stride_};
    load_rows({x, sources, count, width_}, before);
    for (int row = 0; row < count; ++row) {
      if (is_new[row]) find_angles(positions[row]);
      turn_lanes(before[row], after[row]);
    }
    store_rows(after, {out, targets, count, width_});
  }

 private:
  AG_INLINE void find_angles(Position<Real> position) {
    if (has_angles_ && position.whole == position_.whole && position.fraction == position_.fraction)
      return;
    if (r_.tables.rows > 0) {
      read_angles(position.whole);
    } else {
      compute_angles(position);
    }
    position_ = position;
    has_angles_ = true;
  }

  void read_angles(uint64_t position) {
    for (int32_t pair = 0; pair < r_.pairs; ++pair) {
      const auto angle = r_.tables.at<Real>(position, pair);
      const int32_t first = r_.first_channel(pair);
      cosines_[first] = cosines_[first + r_.gap()] = angle.cosine;
      sines_[first] = -angle.sine;
      sines_[first + r_.gap()] = angle.sine;
    }
    for (int c = 2 * r_.pairs; c % kLanes != 0; ++c) cosines_[c] = sines_[c] = 0;
  }

  void compute_angles(Position<Real> position) {
    const int rotated = round_up((whole_vectors_ && !r_.interleaved ? 1 : 2) * r_.pairs, kLanes);
    Int phases[kMaxRotaryDim];
#pragma GCC unroll 4
    for (int c = 0; c < rotated; ++c)
      phases[c] = leading_bits<Real>(position.whole * channels_.steps[c]);
    const auto magnitude = static_cast<Real>(r_.magnitude);
    for (int c = 0; c < rotated; c += kLanes) {
      const Vec units = __builtin_convertvector(load<Ints>(phases + c), Vec);
      const Vec part = load(channels_.turns + c) * position.fraction;
      const auto angle = cosine_and_sine<Real>(units * kTurnsPerUnit<Real> + part);
      store(cosines_ + c, angle.cosine * magnitude);
      store(sines_ + c, angle.sine * magnitude);
    }
  }

  template <class Element>
  AG_INLINE void turn_vectors(const Element* x, Element* out) const {
    const int pairs = r_.pairs;
    const int width = width_;
    if (r_.interleaved) {
      for (int c = 0; c < 2 * pairs; c += kLanes) {
        const Vec own = read(x + c);
        const Vec partner = alternate<1, 1>(own, alternate<1, 0>(own, own));
        write(out + c, fma(own, load(cosines_ + c), partner * load(sines_ + c)));
      }
    } else {
      const auto turn = [&](int c, Vec first, Vec second) {
        const Vec cosine = load(cosines_ + c);
        const Vec sine = load(sines_ + c);
        write(out + c, fma(first, cosine, second * sine));
        write(out + c + pairs, fma(second, cosine, -first * sine));
      };
      // The last vector may overlap the one before it, and `out` may be `x`.
      const int last = pairs - kLanes;
      const Vec ends[] = {read(x + last), read(x + last + pairs)};
      for (int c = 0; c < last; c += kLanes) turn(c, read(x + c), read(x + c + pairs));
      turn(last, ends[0], ends[1]);
    }
    for (int c = 2 * pairs; c < width; c += kLanes) write(out + c, read(x + c));
  }

  AG_INLINE void turn_lanes(const Real* x, Real* out) const {
    const int gap = r_.gap();
    const int rotated = 2 * r_.pairs;
    const int width = width_;
    int c = 0;
    for (; c < rotated; c += kLanes) {
      const auto side = load<Ints>(channels_.partner_side + c);
      const Vec own = load(x + c);
      const Vec partner = side > 0 ? load(x + c + gap) : load(x + c - gap);
      store(out + c, side == 0 ? own : fma(own, load(cosines_ + c), partner * load(sines_ + c)));
    }
    for (; c < width; c += kLanes) store(out + c, load(x + c));
  }

  const Rotation& r_;
  const Channels& channels_;
  int width_;
  int stride_;
  bool whole_vectors_;  ///< Whether rows can be turned where they lie, with no tile between.
  int64_t b_;
  int64_t i_;
  int64_t h_;
  Position<Real> position_;
  bool has_angles_ = false;
  alignas(kCacheLine) Real cosines_[kMaxRotaryDim];
  alignas(kCacheLine) Real sines_[kMaxRotaryDim];
  alignas(kCacheLine) Real rows_[(2 * kTileRows + 1) * kMaxRotaryDim];
};

void rotate(const Rotation& rotation, Call& call) {
  const Extents& e = rotation.extents;
  const int64_t rows = e.batch * e.rows * e.heads;
  const int64_t tasks = ceil_div<int64_t>(rows, kTaskRows);
  const Channels channels(rotation);
  const int workers = call.workers_for(tasks, 16.0 * static_cast<double>(rows * e.columns));
  call.for_each(workers, tasks, [&](int /*worker*/, int64_t task) {
    const int64_t end = lesser(rows, (task + 1) * kTaskRows);
    Rotator rotator(rotation, channels, task * kTaskRows);
    for (int64_t row = task * kTaskRows; row < end; row += kTileRows) {
      rotator.rotate_next(static_cast<int>(lesser<int64_t>(kTileRows, end - row)));
    }
  });
}

}  // namespace

template <>
RotaryKernels kernels() {
  // Double precision takes the portable kernels, which follow the definition.
  if constexpr (kRealDType == DType::f64) return cpu::kernels<RotaryKernels>();
  return {rotate};
}

}  // namespace attention_grid::cpu::AG_TARGET
