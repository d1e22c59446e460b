// Reads the packed forms of layout.h.
#pragma once

#include "../simd/vec.h"

namespace llmsrv {
namespace {

constexpr int kSteps = kBlockColumns / 4;
constexpr int kHalfVectorBytes = kVectorBytes / 2;

constexpr int8_t kNonLinearValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int8_t kFloat4Values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};  // doubled, plus 12

// One register of a step's codes, a byte each.
template <int Bits, int Low, int Step>
LLMSRV_INLINE RegU unpack(const uint8_t* codes) {
  if constexpr (Bits == 8) {
    return load<RegU>(codes + Step * kVectorBytes);
  } else {
    constexpr uint32_t kEachByte = 0x01010101U;
    const RegU low =
        load<RegU>(codes + Step * Low / 8 * kVectorBytes) >> (Step * Low % 8) & ((1U << Low) - 1) * kEachByte;
    if constexpr (Bits == Low) return low;
    constexpr int kHigh = Bits - Low;
    constexpr int kShift = Step * kHigh % 8;
    const RegU high = load<RegU>(codes + (Low + Step * kHigh / 8) * kVectorBytes);
    const RegU placed = kShift < Low ? high << greater(0, Low - kShift) : high >> greater(0, kShift - Low);
    return low | (placed & (((1U << kHigh) - 1) << Low) * kEachByte);
  }
}

// One block of one panel: weight = scale * (code - zero) + minimum - excess.
template <WeightType Type>
struct PanelBlock {
  static constexpr Form kForm = form_of(Type);
  static constexpr int kParts = kForm.has_halves() ? 2 : 1;  // each has its own scale
  static constexpr int kPartSteps = kSteps / kParts;
  static constexpr bool kHasExcess = kForm.scaling == Scaling::SuperHalvesMin;

  const uint8_t* header;
  unsigned index;

  static LLMSRV_INLINE PanelBlock at(const uint8_t* first_panel, int panel, unsigned block) {
    const size_t group = block / kForm.group_blocks();
    return {first_panel + (2 * group + panel) * kForm.group_bytes(), block % kForm.group_blocks()};
  }

  template <int Step>
  [[nodiscard]] LLMSRV_INLINE RegU codes(int reg) const {
    const uint8_t* block = header + kForm.header_bytes() + index * kForm.block_bytes();
    const RegU plain = unpack<kForm.bits, kForm.low_bits(), Step>(block + reg * sizeof(RegU));
    if constexpr (kForm.codebook == Codebook::None) return plain;
    return reg_look_up(kForm.codebook == Codebook::Float4 ? kFloat4Values : kNonLinearValues, plain);
  }

  [[nodiscard]] LLMSRV_INLINE const uint8_t* factors(int which) const {
    return header + kVectorBytes + (kForm.scaling == Scaling::Super ? index : 2 * index + which) * kLanes;
  }

  [[nodiscard]] LLMSRV_INLINE Vec nibbles(int part, int shift) const {
    return LLMSRV_EACH(reg_to_float(reg_load_i8(factors(part) + r * kRegLanes) >> shift & 15));
  }

  [[nodiscard]] LLMSRV_INLINE Vec byte_floats(int part) const {
    return LLMSRV_EACH((RegF)(((RegU)reg_load_i8(factors(part) + r * kRegLanes) << kByteFloatShift) + kBitsOfOne));
  }

  [[nodiscard]] LLMSRV_INLINE Vec scale(int part) const {
    if constexpr (kHasExcess) return load_f16(header) * nibbles(part, 0);
    if constexpr (kForm.scaling == Scaling::FloatHalves) return load_f32(header) * byte_floats(part);
    if constexpr (kForm.is_super()) return load_f16(header) * load_i8(factors(part));
    const uint8_t* own = header + index * kHalfVectorBytes;
    return kForm.codebook == Codebook::Float4 ? load_bf16(own) : load_f16(own);
  }

  [[nodiscard]] LLMSRV_INLINE Vec minimum() const {
    if constexpr (kForm.is_super()) return load_f16(header + kHalfVectorBytes) * load_i8(factors(1));
    return load_f16(header + kHalfVectorBytes);
  }

  [[nodiscard]] LLMSRV_INLINE Vec excess(int part) const {
    return load_f16(header + kHalfVectorBytes) * nibbles(part, 4);
  }
};

}  // namespace
}  // namespace llmsrv
