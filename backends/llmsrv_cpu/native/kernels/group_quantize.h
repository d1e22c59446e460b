// Rounds activations to the groups that K-quants take (see QuantGroup). Each loop is plain enough to be vectorized.
#pragma once

#include "../kernels.h"
#include "../simd/vec.h"

namespace llmsrv {
namespace {

// Fills in all that follows from a group's codes and its blocks' shifts.
LLMSRV_INLINE void sum_codes(const int (&shifts)[kSuperBlocks], QuantGroup* out) {
  constexpr int kBias = 128 * 8;
  uint32_t steps[kSuperColumns / 4];  // the sum of columns 0 and 1, and above it that of columns 2 and 3
  for (int step = 0; step < kSuperColumns / 4; ++step) {
    const uint32_t biased = load<uint32_t>(out->codes + 4 * step) ^ 0x80808080U;
    steps[step] = (biased & 0x00FF00FFU) + (biased >> 8 & 0x00FF00FFU);
  }
  int halves[2 * kSuperBlocks];
#pragma GCC unroll 1
  for (int half = 0; half < 2 * kSuperBlocks; ++half) {
    const uint32_t both = steps[4 * half] + steps[4 * half + 1] + steps[4 * half + 2] + steps[4 * half + 3];
    const int first = static_cast<int>(both & 0xFFFF) - kBias;
    const int second = static_cast<int>(both >> 16) - kBias;
    out->initials[half] = ShortDot::initial(-kGroupZero * first, -kGroupZero * second);
    halves[half] = first + second;
  }
#pragma GCC unroll 1
  for (int block = 0; block < kSuperBlocks; ++block) {
    out->shifts[block] = ShortDot::shift_by(shifts[block]);
    out->places[block] = static_cast<uint8_t>(shifts[block] * 8);
    out->half_sums[2 * block] = static_cast<int16_t>(halves[2 * block] << shifts[block]);
    out->half_sums[2 * block + 1] = static_cast<int16_t>(halves[2 * block + 1] << shifts[block]);
    out->sums[block] = static_cast<int16_t>((halves[2 * block] + halves[2 * block + 1]) << shifts[block]);
  }
}

LLMSRV_INLINE void quantize_group(const float* x, QuantGroup* out) {
  constexpr float kMostHalf = kMostHalfMagnitude - kLanes * 0.5F;  // rounding may add a half to each code
  float least_scales[kSuperBlocks];
  float greatest = 0;
  for (int block = 0; block < kSuperBlocks; ++block) {
    const float* own = x + block * kBlockColumns;
    const Vec larger = max(abs(load_f32(own)), abs(load_f32(own + kLanes)));
    const float by_one = max_lane(larger) * (1.0F / 127);
    const float by_half = sum_lanes(larger) * (1 / kMostHalf);
    least_scales[block] = by_one > by_half ? by_one : by_half;
    if (least_scales[block] > greatest || __builtin_isnan(by_half)) greatest = least_scales[block];
  }
  const float inverse = greatest > 1e-30F ? 1 / greatest : 0.0F;
  out->scale = greatest / (1 << kMostGroupShift);
  int shifts[kSuperBlocks];
  float factors[kSuperBlocks];
#pragma GCC unroll 1
  for (int block = 0; block < kSuperBlocks; ++block) {
    int halvings = 0;
    repeat<kMostGroupShift>([&](int times) LLMSRV_LAMBDA {
      halvings += least_scales[block] * static_cast<float>(2 << times) <= greatest ? 1 : 0;
    });
    shifts[block] = kMostGroupShift - halvings;
    factors[block] = inverse * static_cast<float>(1 << halvings);
  }
  for (int at = 0; at < kSuperColumns; at += kLanes)
    store_i8(out->codes + at, load_f32(x + at) * splat(factors[at / kBlockColumns]));
  sum_codes(shifts, out);
}

inline void quantize_groups(const float* x, int count, QuantGroup* out, int stride) {
  for (int at = 0; at < count; at += kSuperColumns, out += stride) {
    const auto* next = reinterpret_cast<const uint8_t*>(out + stride);
    for (size_t line = 0; line < sizeof(QuantGroup); line += kVectorBytes) __builtin_prefetch(next + line, 1, 3);
    quantize_group(x + at, out);
  }
}

}  // namespace
}  // namespace llmsrv
