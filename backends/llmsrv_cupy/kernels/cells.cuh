// One head of a cached key or value, in GGUF's encoding. A store is [cell][head] of them.
#pragma once

#include "common.cuh"

enum CellType { kCellF32, kCellF16, kCellQ8_0 };

constexpr int kPageTokens = 16;
constexpr int kMostHeadSize = 640;
constexpr int kQ8Bytes = 2 + kBlock;

INLINE int head_bytes(int type, int size) {
  return type == kCellQ8_0 ? size / kBlock * kQ8Bytes : size * (type == kCellF32 ? 4 : 2);
}

INLINE float decode_element(int type, const u8* head, int index) {
  if (type == kCellF32) return load<float>(head + 4 * index);
  if (type == kCellF16) return from_half(load<u16>(head + 2 * index));
  const u8* block = head + index / kBlock * kQ8Bytes;
  return from_half(load<u16>(block)) * i8(block[2 + index % kBlock]);
}

// The whole warp calls this. What it writes is always finite, so attention may give a written cell a weight of zero.
template <class Read>
INLINE void encode_head(int type, Read read, int size, u8* head) {
  for (int index = lane_id(); index < size; index += kWarp) {
    const float value = within_half_range(read(index));
    if (type == kCellF32) {
      store(head + 4 * index, value);
    } else if (type == kCellF16) {
      store(head + 2 * index, to_half(value));
    } else {
      u8* block = head + index / kBlock * kQ8Bytes;
      const float scale = lanes_max(fabsf(value)) / 127.0F;
      block[2 + lane_id()] = u8(scale > 0.0F ? int(roundf(value * (1.0F / scale))) : 0);
      if (lane_id() == 0) store(block, to_half(scale));
    }
  }
}
