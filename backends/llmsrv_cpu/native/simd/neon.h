// NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "base.h"

namespace llmsrv {
namespace {

using RegF = float32x4_t;
using RegI = int32x4_t;
using RegU = uint32x4_t;

constexpr int kQuantTileTokens = 4;

LLMSRV_INLINE RegF reg_splat(float x) { return vdupq_n_f32(x); }
LLMSRV_INLINE RegF reg_fma(RegF a, RegF b, RegF c) { return vfmaq_f32(c, a, b); }
LLMSRV_INLINE RegF reg_max(RegF a, RegF b) { return vmaxq_f32(a, b); }
LLMSRV_INLINE RegF reg_min(RegF a, RegF b) { return vminq_f32(a, b); }
LLMSRV_INLINE RegI reg_round(RegF x) { return vcvtnq_s32_f32(x); }
LLMSRV_INLINE bool reg_any_greater(RegF a, RegF b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }

LLMSRV_INLINE RegF reg_load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
LLMSRV_INLINE RegU reg_load_u16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
LLMSRV_INLINE RegI reg_load_i8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from))))));
}
LLMSRV_INLINE void reg_store_f16(void* to, RegF x) { store(to, vcvt_f16_f32(x)); }
LLMSRV_INLINE void reg_store_i8(void* to, RegI x) {
  const int16x4_t words = vqmovn_s32(x);
  store<uint32_t>(to, vget_lane_u32(vreinterpret_u32_s8(vqmovn_s16(vcombine_s16(words, words))), 0));
}

LLMSRV_INLINE RegU reg_look_up(const int8_t* table, RegU nibbles) {
  return vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_u32(nibbles)));
}

template <class Combine>
LLMSRV_INLINE float reg_fold(RegF x, const Combine& combine) {
  x = combine(x, vextq_f32(x, x, 2));
  return combine(x, vrev64q_f32(x))[0];
}

constexpr int kSignedBias = 0;

template <int Bits>
struct Dot {
  RegI sum;

  LLMSRV_INLINE void start(RegI initial) { sum = initial; }

  template <int Step>
  LLMSRV_INLINE void add(RegU weights, const int8_t* codes) {
    sum = vdotq_laneq_s32(sum, vreinterpretq_s8_u32(weights), vld1q_s8(codes + Step / 4 * 16), Step % 4);
  }

  [[nodiscard]] LLMSRV_INLINE RegI finish() const { return sum; }
};

}  // namespace
}  // namespace llmsrv
