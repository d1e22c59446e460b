// Repacks a file's rows on the device, and looks tokens up in them.
#include "packed.cuh"

constexpr int kFileBytes = FILE_BLOCK_BYTES;  // of the file's own unit: a value, a block or a super-block

// Files align their blocks to two bytes at best.
INLINE u32 file_word(const u8* at) {
  if constexpr (kFileBytes % 2) return at[0] | at[1] << 8 | at[2] << 16 | u32(at[3]) << 24;
  return load<u16>(at) | u32(load<u16>(at + 2)) << 16;
}

// The unsigned codes of columns 4 * word and on of block `index` of one unit of the file, a byte each.
INLINE u32 file_codes(const u8* unit, int index, int word) {
  const auto bits = [unit](int offset, int shift, u32 mask) {
    return file_word(unit + offset) >> shift & mask * 0x01010101U;
  };
  if constexpr (kType == Type::Q6_K) {
    return bits(index / 4 * 64 + index % 2 * 32 + 4 * word, index & 2 ? 4 : 0, 15) |
           bits(128 + index / 4 * 32 + 4 * word, index % 4 * 2, 3) << 4;
  } else if constexpr (kSuper) {
    const u32 low = bits(kFileBytes - 128 + index / 2 * 32 + 4 * word, index % 2 * 4, 15);
    return kExtraBits ? low | bits(16 + 4 * word, index, 1) << 4 : low;
  } else {
    u32 codes = bits(kFileBytes - 16 + word % 4 * 4, word / 4 * 4, 15);
    if constexpr (kExtraBits == 1) {
      const u32 fifth = file_word(unit + kFileBytes - 20) >> 4 * word;
      for (int i = 0; i < 4; ++i) codes |= (fifth >> i & 1) << (8 * i + 4);
    }
    return codes;
  }
}

INLINE void pack_codes(const u8* unit, int index, u8* record, int row) {
  u32 nibbles[4] = {};
  u32 extra[2] = {};
#pragma unroll
  for (int word = 0; word < 8; ++word) {
    const int half = word / 4, quarter = word % 4;
    if constexpr (kPieces == 2) {
      store(record + half * kPieceBytes + 16 * row + 4 * quarter, file_word(unit + 2 + 4 * word));
    } else {
      // Flipping the top bit turns a code that counts from the middle into two's complement.
      const u32 codes = file_codes(unit, index, word) ^ (kHasMinimum || kFloat4 ? 0 : 0x08080808U << kExtraBits);
      nibbles[quarter] |= (codes >> kExtraBits & 0x0F0F0F0FU) << 4 * half;
      if constexpr (kExtraBits == 1) extra[0] |= (codes & 0x01010101U) << word;
      if constexpr (kExtraBits == 2) extra[half] |= (codes & 0x03030303U) << 2 * quarter;
    }
  }
  if constexpr (kPieces == 1) store(record + 16 * row, Words{{nibbles[0], nibbles[1], nibbles[2], nibbles[3]}});
#pragma unroll
  for (int i = 0; i < kExtraBits; ++i) store(record + kExtraOffset + 4 * (kExtraBits * row + i), extra[i]);
}

INLINE void pack_scales(const u8* unit, int index, u8* header, u8* scales) {
  if constexpr (kFloat4) {
    store(scales, u16(unit[0] < 2 ? 0x20 << unit[0] : (unit[0] - 1) << 7));  // halved, since the codes are doubled
  } else if constexpr (!kSuper) {
    for (int i = 0; i < kScaleBytes; ++i) scales[i] = unit[i];
  } else {
    const u8* super = kTwoScales ? unit + 208 : unit;
    for (int i = 0; index == 0 && i < kSuperBytes; ++i) header[i] = super[i];
    for (int i = 0; i < 2; ++i) {
      if constexpr (kTwoScales) {
        scales[i] = unit[192 + 2 * index + i];
      } else {
        // The first four of each kind are plain 6-bit numbers. Their spare bits top up the nibbles of the last four.
        const u8 early = unit[4 + 4 * i + index % 4];
        scales[i] = index < 4 ? early & 63 : (early >> 2 & 48) | (unit[8 + index] >> 4 * i & 15);
      }
    }
  }
}

INLINE void pack_floats(const u8* from, int count, u8* record, int row) {
  constexpr int kPerPiece = kBlock / kPieces;
  const auto widened = [from](int i) { return __uint_as_float(u32(load<u16>(from + 2 * i)) << 16); };
  float scale = 1.0F;
  if constexpr (kType == Type::BF16) {
    u32 magnitude = 0;
    for (int i = 0; i < count; ++i) magnitude = larger(magnitude, magnitude_bits(widened(i)));
    scale = half_scale(magnitude);
    store(record + kScaleOffset + 2 * row, u16(__float_as_uint(scale) >> 16));
  }
  for (int i = 0; i < count; ++i) {
    u8* to = record + i / kPerPiece * kPieceBytes + 16 * row + i % kPerPiece * kFileBytes;
    if constexpr (kType == Type::F32) store(to, load<u32>(from + 4 * i));
    if constexpr (kType == Type::F16) store(to, load<u16>(from + 2 * i));
    if constexpr (kType == Type::BF16) store(to, to_half(widened(i) / scale));
  }
}

// Row r of the weight becomes row r / 8 * spacing + r % 8 + shift of the matrix, whose padding is already zero.
KERNEL(kThreads, 4)
pack(const u8* __restrict__ file, int first_row, int rows, int row_bytes, int columns, int spacing, int shift,
     u8* __restrict__ matrix) {
  const int blocks = ceil_div(columns, kBlock);
  for (int task = blockIdx.x * kThreads + threadIdx.x; task < rows * blocks; task += gridDim.x * kThreads) {
    const int block = task % blocks, index = block % kGroupBlocks;
    const int source = first_row + task / blocks;
    const int target = source / 8 * spacing + source % 8 + shift, row = target % kStripRows;
    const u8* from = file + i64(task / blocks) * row_bytes;
    u8* group = matrix + group_offset(target / kStripRows, blocks, block / kGroupBlocks);
    u8* record = group + kHeaderBytes + index * kRecordBytes;
    if constexpr (kQuantized) {
      const u8* unit = from + (kSuper ? block / kGroupBlocks : block) * kFileBytes;
      pack_codes(unit, index, record, row);
      pack_scales(unit, index, group + kSuperBytes * row, record + kScaleOffset + kScaleBytes * row);
    } else {
      pack_floats(from + block * kBlock * kFileBytes, smaller(kBlock, columns - block * kBlock), record, row);
    }
  }
}

// Grid: [token][columns / (8 * kThreads)]. A thread decodes a quarter of a block.
KERNEL(kThreads, 4)
look_up(const u8* __restrict__ matrix, int columns, const int* __restrict__ tokens, float* __restrict__ out) {
  const int task = blockIdx.y * kThreads + threadIdx.x;
  const int block = task / 4, quarter = task % 4, blocks = ceil_div(columns, kBlock);
  if (block >= blocks) return;
  const int token = tokens[blockIdx.x], row = token % kStripRows;
  const u8* group = matrix + group_offset(token / kStripRows, blocks, block / kGroupBlocks);
  const u8* record = group + kHeaderBytes + block % kGroupBlocks * kRecordBytes;
  const Scales scales = read_scales(record, row, read_super_scales(group, row));
  out += i64(blockIdx.x) * columns + block * kBlock;
  if constexpr (kQuantized) {
    u32 codes[2];
    read_codes<1>(record, row, quarter, codes);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float scale = kTwoScales && i >= 4 ? scales.second : scales.first;
      out[i / 4 * 16 + 4 * quarter + i % 4] = fmaf(scale, i8(codes[i / 4] >> i % 4 * 8), scales.minimum);
    }
  } else {
    float values[8];
    read_floats(record, row, quarter, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (block * kBlock + 8 * quarter + i < columns) out[8 * quarter + i] = values[i] * scales.first;
    }
  }
}
