// Finds the points of a lattice by their numbers, one for each lane. A point is a word of codes (see lattice.h).
#pragma once

#include "../simd/vec.h"

namespace llmsrv {
namespace {

constexpr int points_in_block(WeightType type) { return type >= WeightType::IQ3_XXS ? 8 : 4; }

struct TwoPoints {
  RegU first, second;
};

class GatheredPoints {
 public:
  explicit GatheredPoints(const uint8_t* points) : points_(points) {}

  [[nodiscard]] LLMSRV_INLINE TwoPoints two(RegU first, RegU second, int /*turn*/) const {
    return {reg_gather(points_, first), reg_gather(points_, second)};
  }

 private:
  const uint8_t* points_;
};

template <WeightType Type>
class LatticePoints : public GatheredPoints {
 public:
  using GatheredPoints::GatheredPoints;
};

#ifdef LLMSRV_HALF_LOOK_UPS

// A point's codes fit 16 bits, and permuting a table of up to 512 of those is faster than gathering. For 1,024 they are
// alike, and use different units, so they take turns.
template <WeightType Type>
  requires(Type >= WeightType::IQ2_XXS)
class LatticePoints<Type> {
 public:
  explicit LatticePoints(const uint8_t* points) : gathered_(points) {
    for (int number = 0; number < kCount; ++number) {
      const auto point = load<uint32_t>(points + 4 * number);
      halves_[number] = static_cast<uint16_t>(point | point >> kFold);
    }
  }

  [[nodiscard]] LLMSRV_INLINE TwoPoints two(RegU first, RegU second, int turn) const {
    if (kCount > 512 && turn % 2) return gathered_.two(first, second, turn);
    const RegU both = reg_look_up_halves<kCount>(halves_, first | second << 16);
    return {unfolded(both & 0xFFFFU), unfolded(both >> 16)};
  }

 private:
  static constexpr int kCount = lattice_points(Type);
  static constexpr int kFold = points_in_block(Type) == 8 ? 12 : 14;  // which puts the high codes between the low ones
  static constexpr uint32_t kCodeBits = points_in_block(Type) == 8 ? 0x0F0F0F0FU : 0x33333333U;

  static LLMSRV_INLINE RegU unfolded(RegU half) { return (half | half << kFold) & kCodeBits; }

  alignas(kVectorBytes) uint16_t halves_[kCount];
  GatheredPoints gathered_;
};

#endif

}  // namespace
}  // namespace llmsrv
