// Activations as a matmul reads them: [tile of 8 tokens][block of 32 columns] records.
// A record holds its tokens' values, then for each token a scale and the block's sum.
#pragma once

#include "common.cuh"

enum Form {
  kNoForm,
  kBytes,   // 8-bit codes; word w of the block lies at 2 * (w % 4) + w / 4, so that a lane's two words are adjacent
  kHalves,  // 32 halves, then the 32 halves that rounding left over: 22 bits in all
  kFloats,
};

constexpr int kTileTokens = 8;
constexpr int kCodeBytes = kBlock;
constexpr int kWideBytes = 4 * kBlock;

// All the lanes of a warp call this together, each with its own column of one block of one token.
INLINE void stage(float value, int form, u8* staged, int blocks, int token, int block) {
  const int lane = lane_id();
  const int bytes = form == kBytes ? kCodeBytes : kWideBytes;
  u8* record = staged + (i64(token / kTileTokens) * blocks + block) * kTileTokens * (bytes + 8);
  u8* values = record + token % kTileTokens * bytes;
  if (form == kFloats) return store(values + 4 * lane, value);

  const u32 magnitude = lanes_max(magnitude_bits(value));
  Vec<float, 2> factors = {};
  if (form == kBytes) {
    // Two spare bits make the scale's product with kIntegerBias exact.
    const float scale = __uint_as_float(__float_as_uint(__uint_as_float(magnitude) / 127.0F) & ~3U);
    const int code = scale > 0.0F ? __float2int_rn(value / scale) : 0;
    values[lane / 4 % 4 * 8 + lane / 16 * 4 + lane % 4] = u8(code);
    factors = {{scale, scale * float(lanes_sum(code))}};
  } else {
    factors.at[0] = half_scale(magnitude);
    const float scaled = value / factors.at[0];
    const u16 high = to_half(scaled);
    store(values + 2 * lane, high);
    store(values + 2 * (kBlock + lane), to_half(scaled - from_half(high)));
  }
  if (lane == 0) store(record + kTileTokens * bytes + token % kTileTokens * 8, factors);
}
