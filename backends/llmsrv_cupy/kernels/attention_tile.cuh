// One tile of attention, for the shape that HEAD_SIZE, VALUE_SIZE, KEY_TYPE and VALUE_TYPE name.
//
// A warp has 16 queries. With g = lane / 4 and t = lane % 4, a lane holds queries g and g + 8. Of every 8 positions
// it scores 2t and 2t + 1, and of every 32 dimensions it sums 8t to 8t + 7. Arrays of four are ordered as in mma.cuh.
#pragma once

#include "cells.cuh"
#include "mma.cuh"

// Tensor cores take halves, so queries and weights go in as two halves each, and lose nothing that matters.
#define HALF_TILES (TENSOR_CORES && KEY_TYPE != 0 && VALUE_TYPE != 0)
static_assert(kCellF32 == 0, "HALF_TILES says so");

constexpr int kHeadSize = HEAD_SIZE;
constexpr int kHeadBlocks = (kHeadSize + kBlock - 1) / kBlock;
constexpr int kPadded = kHeadBlocks * kBlock;
constexpr int kValueSize = VALUE_SIZE;
// The end of a latent cache's key is its value. That is too long for registers, so each block sums one slice of it.
constexpr bool kLatent = LATENT;
constexpr int kValueSlices = VALUE_SLICES;
constexpr int kValueBlocks = (kValueSize + kValueSlices * kBlock - 1) / (kValueSlices * kBlock);  // of one slice
constexpr int kSliceSize = kValueBlocks * kBlock;
constexpr int kStoredValueSize = kLatent ? kHeadSize : kValueSize;
constexpr int kWidest = kPadded > kSliceSize ? kPadded : kSliceSize;
// A query's values are followed by the factor that they were divided by, and padding that keeps the next aligned.
constexpr int kQueryFactor = 4 * kPadded;
constexpr int kQueryBytes = kQueryFactor + 16;
constexpr int kAttendThreads = 4 * kWarp;
// In positions. Tiles must fit 48 KiB of shared memory, and the sums of a large head leave few registers for scores.
constexpr int kTile = kWidest > 256 && !HALF_TILES ? 8 : kWidest > 128 ? 16 : HALF_TILES ? 64 : 32;
// In words. The padding spreads the lanes of one read over the banks.
constexpr int kKeyPitch = HALF_TILES ? (kPadded / 2) | 16 : kPadded + 4;
constexpr int kValuePitch = HALF_TILES ? kSliceSize / 2 + 4 : kSliceSize + 4;
// Scores magnify a key's rounding, so 8-bit keys stay codes, which halves hold exactly. Their scales follow the tile.
constexpr bool kKeyCodes = HALF_TILES && KEY_TYPE == kCellQ8_0;
constexpr int kKeyScales = kTile * kKeyPitch;
constexpr int kKeyWords = kKeyScales + (kKeyCodes ? kHeadBlocks * kTile : 0);

using TileScores = float[kTile / 8][4];
using Outputs = float[kValueBlocks][4][4];  // [block][j][2 * query + e] is dimension 32 * block + 8t + 4e + j

INLINE float code_at(const u8* block, int index) { return i8(load<u16>(block + 2 + index / 2 * 2) >> index % 2 * 8); }

template <int Type, int Size>
INLINE void read_eight(const u8* head, int first, float (&values)[8]) {
  if constexpr (Type == kCellQ8_0) {
    const u8* block = head + first / kBlock * kQ8Bytes;
    const float scale = from_half(load<u16>(block));
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = scale * code_at(block + first % kBlock, i);
  } else if constexpr (Size % 8 != 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = first + i < Size ? decode_element(Type, head, first + i) : 0.0F;
  } else if constexpr (Type == kCellF16) {
    const auto words = load<Words>(head + 2 * first);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = from_half(words.at[i / 2] >> i % 2 * 16);
  } else {
    const Floats floats[2] = {load<Floats>(head + 4 * first), load<Floats>(head + 4 * first + 16)};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = floats[i / 4].at[i % 4];
  }
}

// Copies eight elements to a column of a tile. Without a head they are zero: an unwritten cell may hold NaN.
template <int Type, int Size>
INLINE void fill_eight(const u8* head, int first, u32* row, int column) {
  const bool present = head && first < Size;
  if constexpr (HALF_TILES && Type == kCellF16 && Size % 8 == 0) {
    store(row + column / 2, present ? load<Words>(head + 2 * first) : Words{});
  } else {
    float v[8] = {};
    if (present) read_eight<Type, Size>(head, first, v);
    if constexpr (HALF_TILES) {
      Words words;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words.at[i] = pack_halves(within_half_range(v[2 * i]), within_half_range(v[2 * i + 1]));
      store(row + column / 2, words);
    } else {
      store(row + column, Floats{{v[0], v[1], v[2], v[3]}});
      store(row + column + 4, Floats{{v[4], v[5], v[6], v[7]}});
    }
  }
}

INLINE void fill_key(const u8* head, int first, int row, u32* keys) {
  if constexpr (kKeyCodes) {
    Words words = {};
    float scale = 0.0F;
    if (head) {
      const u8 *block = head + first / kBlock * kQ8Bytes, *codes = block + first % kBlock;
      scale = from_half(load<u16>(block));
#pragma unroll
      for (int i = 0; i < 4; ++i) words.at[i] = pack_halves(code_at(codes, 2 * i), code_at(codes, 2 * i + 1));
    }
    store(keys + row * kKeyPitch + first / 2, words);
    if (first % kBlock == 0) store(keys + kKeyScales + first / kBlock * kTile + row, scale);
  } else {
    fill_eight<KEY_TYPE, kHeadSize>(head, first, keys + row * kKeyPitch, first);
  }
}

#if HALF_TILES

// A power of two that brings a query of this magnitude within a half's range.
INLINE float query_factor(u32 magnitude) { return fmaxf(half_scale(magnitude), 1.0F); }

INLINE void write_query(u8* query, int index, float value) {
  u8* at = query + index / kBlock * 4 * kBlock + index % kBlock * 2;
  store(at, to_half(value));
  store(at + 2 * kBlock, to_half(value - from_half(to_half(value))));
}

INLINE void score_tile(const u8* const (&queries)[2], const u32* keys, TileScores& scores) {
  const int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll 1
  for (int block = 0; block < kHeadBlocks; ++block) {
    const int at = block * 4 * kBlock + 16 * t;
    const Words high[2] = {load<Words>(queries[0] + at), load<Words>(queries[1] + at)};
    const Words low[2] = {load<Words>(queries[0] + at + 2 * kBlock), load<Words>(queries[1] + at + 2 * kBlock)};
#pragma unroll
    for (int j = 0; j < kTile / 8; ++j) {
      const auto key = load<Words>(keys + (8 * j + g) * kKeyPitch + 16 * block + 4 * t);
      if constexpr (kKeyCodes) {
        const auto scales = load<Vec<float, 2>>(keys + kKeyScales + block * kTile + 8 * j + 2 * t);
        float dots[4] = {};
        mma_32_halves(dots, low[0].at, low[1].at, key.at);
        mma_32_halves(dots, high[0].at, high[1].at, key.at);
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[j][i] = fmaf(dots[i], scales.at[i % 2], scores[j][i]);
      } else {
        mma_32_halves(scores[j], low[0].at, low[1].at, key.at);
        mma_32_halves(scores[j], high[0].at, high[1].at, key.at);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float factor = load<float>(queries[r] + kQueryFactor);
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) scores[i / 2][2 * r + i % 2] *= factor;
  }
}

INLINE void add_values(const TileScores& weights, const u32* values, Outputs& outputs) {
  const int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll
  for (int step = 0; step < kTile / 16; ++step) {
    u32 high[2][2], low[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = weights[2 * step + i % 2] + i / 2 * 2;
      const u32 rounded = high[i / 2][i % 2] = pack_halves(pair[0], pair[1]);
      low[i / 2][i % 2] = pack_halves(pair[0] - from_half(rounded), pair[1] - from_half(rounded >> 16));
    }
#pragma unroll
    for (int block = 0; block < kValueBlocks; ++block) {
      Vec<u32, 2> rows[4];  // dimensions 4g to 4g + 3 of the lane's four positions
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[i] =
            load<Vec<u32, 2>>(values + (16 * step + i / 2 * 8 + 2 * t + i % 2) * kValuePitch + 16 * block + 2 * g);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const u32 halves = j % 2 ? 0x7632 : 0x5410;
        const u32 column[2] = {__byte_perm(rows[0].at[j / 2], rows[1].at[j / 2], halves),
                               __byte_perm(rows[2].at[j / 2], rows[3].at[j / 2], halves)};
        mma_16_halves(outputs[block][j], low[0], low[1], column);
        mma_16_halves(outputs[block][j], high[0], high[1], column);
      }
    }
  }
}

#else

INLINE float query_factor(u32) { return 1.0F; }

INLINE void write_query(u8* query, int index, float value) { store(query + 4 * index, value); }

INLINE void score_tile(const u8* const (&queries)[2], const u32* keys, TileScores& scores) {
  const int t = lane_id() % 4;
#pragma unroll 2
  for (int first = 0; first < kHeadSize; first += 4) {
    const Floats q[2] = {load<Floats>(queries[0] + 4 * first), load<Floats>(queries[1] + 4 * first)};
#pragma unroll
    for (int own = 0; own < kTile / 4; ++own) {
      const auto key = load<Floats>(keys + (own / 2 * 8 + 2 * t + own % 2) * kKeyPitch + first);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = scores[own / 2][i / 4 * 2 + own % 2];
        score = fmaf(q[i / 4].at[i % 4], key.at[i % 4], score);
      }
    }
  }
}

INLINE void add_values(const TileScores& weights, const u32* values, Outputs& outputs) {
  const int t = lane_id() % 4;
#pragma unroll
  for (int own = 0; own < kTile / 4; ++own) {
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
      const float weight[2] = {from_lane(weights[own / 2][own % 2], lane_id() - t + holder),
                               from_lane(weights[own / 2][2 + own % 2], lane_id() - t + holder)};
      const u32* row = values + (own / 2 * 8 + 2 * holder + own % 2) * kValuePitch + 8 * t;
#pragma unroll
      for (int part = 0; part < 2 * kValueBlocks; ++part) {
        const auto value = load<Floats>(row + part / 2 * kBlock + part % 2 * 4);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& output = outputs[part / 2][i % 4][i / 4 * 2 + part % 2];
          output = fmaf(weight[i / 4], value.at[i % 4], output);
        }
      }
    }
  }
}

#endif
