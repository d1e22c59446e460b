// Vec is 16 floats in however many registers that takes, so that kernels are written once and sum in one order.
#pragma once

#include LLMSRV_SIMD_HEADER

namespace llmsrv {
namespace {

constexpr int kRegLanes = sizeof(RegF) / sizeof(float);
constexpr int kRegs = kLanes / kRegLanes;
constexpr float kInfinity = __builtin_inff();

using RegHalves = int16_t __attribute__((vector_size(sizeof(RegI))));

struct Vec {
  RegF reg[kRegs];
};

template <class Make>
LLMSRV_INLINE Vec each(const Make& make) {
  Vec result;
  repeat<kRegs>([&](int r) LLMSRV_LAMBDA { result.reg[r] = make(r); });
  return result;
}

// Evaluates the expression for each register r.
#define LLMSRV_EACH(...) each([&]([[maybe_unused]] int r) LLMSRV_LAMBDA -> RegF { return __VA_ARGS__; })

LLMSRV_INLINE RegF reg_to_float(RegI x) { return __builtin_convertvector(x, RegF); }

// Where a sum starts. GCC would copy one zero register to all, and a copy costs more than the idiom for zero.
LLMSRV_INLINE RegI reg_zero() {
  RegI zero{};  // NOLINT(misc-const-correctness): the statement of assembly writes it
#if defined(LLMSRV_VNNI) && defined(__AVX512VL__)
  asm volatile("vpxord %x0, %x0, %x0" : "=v"(zero));
#endif
  return zero;
}

LLMSRV_INLINE Vec splat(float x) { return LLMSRV_EACH(reg_splat(x)); }
LLMSRV_INLINE Vec operator+(Vec a, Vec b) { return LLMSRV_EACH(a.reg[r] + b.reg[r]); }
LLMSRV_INLINE Vec operator-(Vec a, Vec b) { return LLMSRV_EACH(a.reg[r] - b.reg[r]); }
LLMSRV_INLINE Vec operator*(Vec a, Vec b) { return LLMSRV_EACH(a.reg[r] * b.reg[r]); }
LLMSRV_INLINE Vec operator/(Vec a, Vec b) { return LLMSRV_EACH(a.reg[r] / b.reg[r]); }
LLMSRV_INLINE Vec operator-(Vec a) { return LLMSRV_EACH(-a.reg[r]); }
LLMSRV_INLINE Vec fma(Vec a, Vec b, Vec c) { return LLMSRV_EACH(reg_fma(a.reg[r], b.reg[r], c.reg[r])); }
LLMSRV_INLINE Vec max(Vec a, Vec b) { return LLMSRV_EACH(reg_max(a.reg[r], b.reg[r])); }
LLMSRV_INLINE Vec min(Vec a, Vec b) { return LLMSRV_EACH(reg_min(a.reg[r], b.reg[r])); }
LLMSRV_INLINE Vec abs(Vec a) { return LLMSRV_EACH((RegF)((RegU)a.reg[r] & 0x7FFFFFFFU)); }
LLMSRV_INLINE Vec round(Vec a) { return LLMSRV_EACH(reg_to_float(reg_round(a.reg[r]))); }

// NaN stays NaN: on x86, max and min return their second operand for it.
LLMSRV_INLINE Vec clamp(Vec x, float bound) {
  return LLMSRV_EACH(reg_min(reg_splat(bound), reg_max(reg_splat(-bound), x.reg[r])));
}

LLMSRV_INLINE Vec load_f32(const void* from) {
  return LLMSRV_EACH(load<RegF>(static_cast<const uint8_t*>(from) + r * sizeof(RegF)));
}
LLMSRV_INLINE Vec load_f16(const uint8_t* from) { return LLMSRV_EACH(reg_load_f16(from + 2 * r * kRegLanes)); }
LLMSRV_INLINE Vec load_bf16(const uint8_t* from) {
  return LLMSRV_EACH((RegF)(reg_load_u16(from + 2 * r * kRegLanes) << 16));
}
LLMSRV_INLINE Vec load_i8(const uint8_t* from) { return LLMSRV_EACH(reg_to_float(reg_load_i8(from + r * kRegLanes))); }
LLMSRV_INLINE Vec splat_f16(const uint8_t* from) {
  const RegHalves halves = RegHalves{} + load<int16_t>(from);
  return LLMSRV_EACH(reg_load_f16(&halves));
}

LLMSRV_INLINE void store_f32(void* to, Vec x) {
  repeat<kRegs>([&](int r) LLMSRV_LAMBDA { store(static_cast<uint8_t*>(to) + r * sizeof(RegF), x.reg[r]); });
}
LLMSRV_INLINE void store_f16(uint8_t* to, Vec x) {
  repeat<kRegs>([&](int r) LLMSRV_LAMBDA { reg_store_f16(to + 2 * r * kRegLanes, x.reg[r]); });
}
LLMSRV_INLINE void store_i8(void* to, Vec x) {
  repeat<kRegs>([&](int r)
                    LLMSRV_LAMBDA { reg_store_i8(static_cast<uint8_t*>(to) + r * kRegLanes, reg_round(x.reg[r])); });
}

// Combines lanes 8 apart, then 4, 2 and 1, whatever the register width.
template <class Combine>
LLMSRV_INLINE float fold(Vec x, const Combine& combine) {
  for (int distance = kRegs / 2; distance > 0; distance /= 2) {
    for (int r = 0; r < distance; ++r) x.reg[r] = combine(x.reg[r], x.reg[r + distance]);
  }
  return reg_fold(x.reg[0], combine);
}
LLMSRV_INLINE float sum_lanes(Vec x) {
  return fold(x, [](RegF a, RegF b) LLMSRV_LAMBDA -> RegF { return a + b; });
}
LLMSRV_INLINE float max_lane(Vec x) {
  return fold(x, [](RegF a, RegF b) LLMSRV_LAMBDA -> RegF { return reg_max(a, b); });
}

LLMSRV_INLINE bool any_greater(Vec a, Vec b) {
  bool found = false;
  repeat<kRegs>([&](int r) LLMSRV_LAMBDA { found |= reg_any_greater(a.reg[r], b.reg[r]); });
  return found;
}

// Exactly 1 at 0 and exactly 0 from -88 down. e^x = 2^n * e^rest, with Taylor's series for the small rest.
LLMSRV_INLINE Vec exp(Vec x) {
  x = clamp(x, 88.0F);
  const Vec n = round(x * splat(1.44269504F));
  const Vec rest = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), x));  // ln 2, in two parts
  Vec series = splat(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = fma(series, rest, splat(term));
  return series * LLMSRV_EACH((RegF)(((RegU)reg_round(n.reg[r]) + 127U) << 23));
}

// y becomes cap * tanh(y / cap).
LLMSRV_INLINE Vec soft_cap(Vec y, float cap) {
  return splat(cap) - splat(2 * cap) / (exp(y * splat(2 / cap)) + splat(1));
}

}  // namespace
}  // namespace llmsrv
