// Weights as they lie on the device, for the type that WEIGHT_TYPE names.
//
//   matrix = strips of 16 rows
//   strip  = groups of 8 blocks; the last may be short
//   group  = a header with each row's super-block scales, then a record for each block
//   record = [piece][row] 16 bytes of values; [row] fifth and sixth bits; [row] scales
//
// So a lane that owns a row reads 16 bytes, a tensor-core lane reads its quarter of them, and both are coalesced.
#pragma once

#include "common.cuh"

enum class Type { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, MXFP4, Q4_K, Q5_K, Q6_K };

constexpr Type kType = Type::WEIGHT_TYPE;
constexpr bool kQuantized = kType >= Type::Q8_0;
constexpr bool kSuper = kType >= Type::Q4_K;
constexpr bool kHasMinimum = kType == Type::Q4_1 || kType == Type::Q5_1 || kType == Type::Q4_K || kType == Type::Q5_K;
constexpr bool kTwoScales = kType == Type::Q6_K;  // one for each half of a block
constexpr bool kFloat4 = kType == Type::MXFP4;    // its scale is kept as a bf16
constexpr int kExtraBits = kTwoScales ? 2 : kType == Type::Q5_0 || kType == Type::Q5_1 || kType == Type::Q5_K;
constexpr int kPieces = kType == Type::F32 ? 8 : !kQuantized ? 4 : kType == Type::Q8_0 ? 2 : 1;
// Signed codes are unpacked into the top of a byte, which extends their sign for free.
constexpr int kCodeShift = kPieces == 1 && !kHasMinimum && !kFloat4 ? 4 - kExtraBits : 0;
// BF16 is kept as halves times a power of two for each block, since not every tensor core takes it as it is.
constexpr int kScaleBytes = kType <= Type::F16 ? 0 : kHasMinimum && !kSuper ? 4 : 2;
constexpr int kSuperBytes = !kSuper ? 0 : kHasMinimum ? 4 : 2;

constexpr int kStripRows = 16;
constexpr int kGroupBlocks = 8;
constexpr int kPieceBytes = 16 * kStripRows;
constexpr int kExtraOffset = kPieces * kPieceBytes;
constexpr int kScaleOffset = kExtraOffset + 4 * kExtraBits * kStripRows;
constexpr int kRecordBytes = kScaleOffset + kScaleBytes * kStripRows;
constexpr int kHeaderBytes = kSuperBytes * kStripRows;
constexpr int kGroupBytes = kHeaderBytes + kGroupBlocks * kRecordBytes;
static_assert(kGroupBytes == GROUP_BYTES, "the host sizes matrices by this");

INLINE i64 strip_bytes(int blocks) { return i64(blocks) * (kGroupBytes / kGroupBlocks); }

INLINE i64 group_offset(int strip, int blocks, int group) {
  return strip * strip_bytes(blocks) + i64(group) * kGroupBytes;
}

// A weight is code * scale + minimum.
struct Scales {
  float first, second;  // of each half of the block
  float minimum;
};

INLINE Scales read_super_scales(const u8* group, int row) {
  if constexpr (!kSuper) {
    return {};
  } else if constexpr (kHasMinimum) {
    const u32 pair = load<u32>(group + 4 * row);
    return {from_half(pair), 0.0F, -from_half(pair >> 16)};
  } else {
    return {from_half(load<u16>(group + 2 * row)) / (1 << kCodeShift), 0.0F, 0.0F};
  }
}

INLINE Scales read_scales(const u8* record, int row, const Scales& super) {
  const u8* at = record + kScaleOffset + kScaleBytes * row;
  if constexpr (kScaleBytes == 0) {
    return {1.0F, 0.0F, 0.0F};
  } else if constexpr (kScaleBytes == 4) {
    const u32 pair = load<u32>(at);
    return {from_half(pair), 0.0F, from_half(pair >> 16)};
  } else {
    const u16 bits = load<u16>(at);
    if constexpr (kType == Type::BF16 || kFloat4) return {__uint_as_float(u32(bits) << 16), 0.0F, 0.0F};
    if constexpr (kTwoScales) return {super.first * i8(bits), super.first * i8(bits >> 8), 0.0F};
    if constexpr (kSuper) return {super.first * u8(bits), 0.0F, super.minimum * u8(bits >> 8)};
    return {from_half(bits) * (1.0F / (1 << kCodeShift)), 0.0F, 0.0F};
  }
}

// Twice each byte's 4-bit float: 0, 1, 2, 3, 4, 6, 8 or 12, with a sign in the top bit.
INLINE u32 from_float4(u32 nibbles) {
  constexpr u32 kEachByte = 0x01010101U;
  const u32 past_four = nibbles & (nibbles >> 2 & kEachByte) * 3;
  const u32 sizes = (nibbles & 7 * kEachByte) + past_four + 2 * (past_four & past_four >> 1 & kEachByte);
  const u32 negative = (nibbles >> 3 & kEachByte) * 255;
  return (sizes & ~negative) | (((128 * kEachByte - sizes) ^ 128 * kEachByte) & negative);
}

// Unpacks `Count` quarters of a row's block. codes[2 * i + half] has columns 16 * half + 4 * (first + i) and on.
template <int Count>
INLINE void read_codes(const u8* record, int row, int first, u32 (&codes)[2 * Count]) {
  constexpr u32 kEachByte = 0x01010101U;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto words = load<Vec<u32, Count>>(record + half % kPieces * kPieceBytes + 16 * row + 4 * first);
    u32 extra = 0;
    if constexpr (kExtraBits == 1) extra = load<u32>(record + kExtraOffset + 4 * row) >> 4 * half;
    if constexpr (kExtraBits == 2) extra = load<Vec<u32, 2>>(record + kExtraOffset + 8 * row).at[half];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const u32 top = words.at[i] >> 4 * half & 15 * kEachByte;
      const u32 bottom = extra >> kExtraBits * (first + i) & ((1 << kExtraBits) - 1) * kEachByte;
      codes[2 * i + half] = kPieces == 2 ? words.at[i] : (top << kExtraBits | bottom) << kCodeShift;
      if constexpr (kFloat4) codes[2 * i + half] = from_float4(top);
    }
  }
}

// Columns 8 * quarter and on of a row's block, for the types that are not quantized. They still lack their scale.
INLINE void read_floats(const u8* record, int row, int quarter, float (&values)[8]) {
  if constexpr (kType == Type::F32) {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const auto floats = load<Floats>(record + (2 * quarter + piece) * kPieceBytes + 16 * row);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[4 * piece + i] = floats.at[i];
    }
  } else {
    const auto words = load<Words>(record + quarter * kPieceBytes + 16 * row);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = from_half(words.at[i / 2] >> i % 2 * 16);
  }
}
