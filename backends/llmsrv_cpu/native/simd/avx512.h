// AVX-512, with VNNI or without.
#pragma once

#include <immintrin.h>

#include "base.h"

namespace llmsrv {
namespace {

using RegF = float __attribute__((vector_size(64)));
using RegI = int32_t __attribute__((vector_size(64)));
using RegU = uint32_t __attribute__((vector_size(64)));

LLMSRV_INLINE RegF reg_splat(float x) { return _mm512_set1_ps(x); }
LLMSRV_INLINE RegF reg_fma(RegF a, RegF b, RegF c) { return _mm512_fmadd_ps(a, b, c); }
LLMSRV_INLINE RegF reg_max(RegF a, RegF b) { return _mm512_max_ps(a, b); }
LLMSRV_INLINE RegF reg_min(RegF a, RegF b) { return _mm512_min_ps(a, b); }
LLMSRV_INLINE RegI reg_round(RegF x) { return (RegI)_mm512_cvtps_epi32(x); }
LLMSRV_INLINE bool reg_any_greater(RegF a, RegF b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }

LLMSRV_INLINE RegF reg_load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
LLMSRV_INLINE RegU reg_load_u16(const void* from) { return (RegU)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
LLMSRV_INLINE RegI reg_load_i8(const void* from) { return (RegI)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
LLMSRV_INLINE RegI reg_load_i8_pairs(const void* from) { return (RegI)_mm512_cvtepi8_epi16(load<__m256i>(from)); }
LLMSRV_INLINE void reg_store_f16(void* to, RegF x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
LLMSRV_INLINE void reg_store_i8(void* to, RegI x) { store(to, _mm512_cvtsepi32_epi8((__m512i)x)); }

LLMSRV_INLINE RegU reg_look_up(const int8_t* table, RegU nibbles) {
  return (RegU)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)nibbles);
}

LLMSRV_INLINE RegU reg_gather(const void* words, RegU indices) {
  return (RegU)_mm512_i32gather_epi32((__m512i)indices, words, 4);
}

#define LLMSRV_HALF_LOOK_UPS

// Looks up both halves of each lane in a table whose size is a power of two from 64 up.
template <int Size>
LLMSRV_INLINE RegU reg_look_up_halves(const uint16_t* table, RegU indices) {
  const auto all = (__m512i)indices;
  if constexpr (Size == 64) {
    return (RegU)_mm512_permutex2var_epi16(load<__m512i>(table), all, load<__m512i>(table + Size / 2));
  } else {
    const __mmask32 in_upper_half = _mm512_test_epi16_mask(all, _mm512_set1_epi16(Size / 2));
    return (RegU)_mm512_mask_blend_epi16(in_upper_half, (__m512i)reg_look_up_halves<Size / 2>(table, indices),
                                         (__m512i)reg_look_up_halves<Size / 2>(table + Size / 2, indices));
  }
}

template <class Combine>
LLMSRV_INLINE float reg_fold(RegF x, const Combine& combine) {
  x = combine(x, (RegF)_mm512_shuffle_f32x4(x, x, 0x4E));
  x = combine(x, (RegF)_mm512_shuffle_f32x4(x, x, 0xB1));
  x = combine(x, (RegF)_mm512_permute_ps(x, 0x4E));
  return combine(x, (RegF)_mm512_permute_ps(x, 0xB1))[0];
}

// Shifts both halves of each lane.
struct HalfShifts {
  static constexpr int32_t shift_by(int bits) { return bits * 0x10001; }
  static LLMSRV_INLINE RegI shifted(RegI x, int32_t by) {
    return (RegI)_mm512_sllv_epi16((__m512i)x, _mm512_set1_epi32(by));
  }
};

#ifdef __AVX512BF16__

LLMSRV_INLINE void reg_store_bf16(void* to, RegF x) { store(to, _mm512_cvtneps_pbh(x)); }
LLMSRV_INLINE RegF reg_dot_bf16(RegF sum, RegU pairs, RegU others) {
  return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)others);
}

#endif

#ifdef __AVX512VNNI__

#define LLMSRV_VNNI ""
constexpr int kQuantTileTokens = 6;

#else

constexpr int kQuantTileTokens = 4;

LLMSRV_INLINE RegI reg_pair_products(RegU unsigned_bytes, int32_t four) {
  return (RegI)_mm512_maddubs_epi16((__m512i)unsigned_bytes, _mm512_set1_epi32(four));
}
LLMSRV_INLINE RegI reg_signed_pair_products(RegU bytes, int32_t four) {
  const __m512i all = _mm512_set1_epi32(four);
  const __m512i matched = _mm512_mask_sub_epi8(all, _mm512_movepi8_mask((__m512i)bytes), _mm512_setzero_si512(), all);
  return (RegI)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)bytes), matched);
}
LLMSRV_INLINE RegI reg_add_i16(RegI a, RegI b) { return (RegI)_mm512_add_epi16((__m512i)a, (__m512i)b); }
LLMSRV_INLINE RegI reg_products_i16(RegI a, RegI b) { return (RegI)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#endif

}  // namespace
}  // namespace llmsrv

#include "x86_dots.h"
