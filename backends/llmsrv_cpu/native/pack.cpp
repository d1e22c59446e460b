#include "pack.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace llmsrv {
namespace {

using Codes = std::array<uint32_t, kBlockColumns / 4>;  // a block's codes, a byte each

constexpr uint32_t kEachByte = 0x01010101;

uint32_t word(const uint8_t* from, int index) {
  uint32_t value;
  std::memcpy(&value, from + 4 * index, sizeof value);
  return value;
}

// Bits `shift` and up of each of a word's four bytes.
uint32_t field(uint32_t bytes, int shift, int bits) { return bytes >> shift & ((1U << bits) - 1) * kEachByte; }

// Half of an NVFP4 scale, since the table's entries are doubled. It has 4 bits of exponent and 3 of mantissa.
float nvfp4_scale(uint8_t code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  if (code == 0x7F) return 0;  // not a number, which llama.cpp reads as 0 too
  return static_cast<float>(exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 1024;
}

// Four codes of a run of 16. An 8-bit float cannot be 0, so the codes stand in for such a scale.
uint32_t nvfp4_codes(const uint8_t* source, int run, int step) {
  return nvfp4_scale(source[run]) == 0 ? 0 : field(word(source + 4 + 8 * run, step % 2), step / 2 * 4, 4);
}

int byte_float(float value) { return (std::bit_cast<int32_t>(value) - kBitsOfOne) >> kByteFloatShift; }

// The codes of block `index` within one block of the file.
template <WeightType Type>
Codes read_codes(const uint8_t* source, int index) {
  constexpr Form kForm = form_of(Type);
  Codes codes;
  for (int step = 0; step < static_cast<int>(codes.size()); ++step) {
    if constexpr (Type == WeightType::Q8_0) {
      codes[step] = word(source + 2, step);
    } else if constexpr (Type == WeightType::Q6_K) {
      const int half = index / 4;
      codes[step] = field(word(source + 64 * half + index % 2 * 32, step), index % 4 / 2 * 4, 4) |
                    field(word(source + 128 + 32 * half, step), index % 4 * 2, 2) << 4;
    } else if constexpr (kForm.bits < 4) {
      codes[step] = field(word(source + (kForm.bits == 2 ? 16 : 32) + index / 4 * 32, step), index % 4 * 2, 2);
      if (kForm.bits == 3) codes[step] |= field(word(source, step), index, 1) << 2;
    } else if constexpr (Type == WeightType::NVFP4) {
      codes[step] = nvfp4_codes(source, index % 2 * 2 + step / 4, step % 4);
    } else if constexpr (Type == WeightType::IQ4_XS) {
      codes[step] = field(word(source + 8 + 16 * index, step % 4), step / 4 * 4, 4);
    } else if constexpr (kForm.is_super()) {
      codes[step] = field(word(source + (kForm.bits == 5 ? 48 : 16) + index / 2 * 32, step), index % 2 * 4, 4);
      if (kForm.bits == 5) codes[step] |= field(word(source + 16, step), index, 1) << 4;
    } else {
      const uint8_t* nibbles = source + source_block(Type).bytes - 16;
      codes[step] = field(word(nibbles, step % 4), step / 4 * 4, 4);
      // The product spreads four bits over four bytes.
      if (kForm.bits == 5) codes[step] |= ((word(nibbles - 4, 0) >> 4 * step & 15) * 0x204081U & kEachByte) << 4;
    }
  }
  return codes;
}

template <int Bits, int Low>
void write_codes(const Codes& codes, uint8_t* lane) {
  std::array<uint32_t, Bits> vectors{};
  for (int step = 0; step < static_cast<int>(codes.size()); ++step) {
    if constexpr (Bits == 8) {
      vectors[step] = codes[step];
    } else if constexpr (Bits == 6) {
      if (step % 4 < 3) vectors[step / 4 * 3 + step % 4] = codes[step] | field(codes[step | 3], step % 4 * 2, 2) << 6;
    } else {
      vectors[step * Low / 8] |= field(codes[step], 0, Low) << step * Low % 8;
      constexpr int kHigh = Bits - Low;
      if constexpr (kHigh > 0) vectors[Low + step * kHigh / 8] |= field(codes[step], Low, kHigh) << step * kHigh % 8;
    }
  }
  for (int v = 0; v < Bits; ++v) std::memcpy(lane + v * kVectorBytes, &vectors[v], 4);
}

void write_factor_and_minimum(const uint8_t* source, int index, uint8_t* header, int lane) {
  const uint8_t* packed = source + 4;  // sixteen 6-bit numbers in 12 bytes
  for (int which = 0; which < 2; ++which) {
    const int own = packed[4 * which + index % 4];
    const int factor = index < 4 ? own & 63 : (packed[4 + index] >> 4 * which & 15) | own >> 6 << 4;
    const int place = which ? (kSuperBlocks + index / 2 * 2) * kLanes + 2 * lane + index % 2 : index * kLanes + lane;
    // The file's minimum is subtracted, and ours is added.
    header[kVectorBytes + place] = static_cast<uint8_t>(which ? -factor : factor);
  }
}

// `index` is the block's place in its group.
template <WeightType Type>
void write_scales(const uint8_t* source, int index, uint8_t* header, int lane) {
  constexpr Form kForm = form_of(Type);
  const auto copy_half = [&](int entry, int offset) {
    std::memcpy(header + 2 * (entry * kLanes + lane), source + offset, 2);
  };
  const auto set_factor = [&](int which, int value) {
    header[kVectorBytes + (2 * index + which) * kLanes + lane] = static_cast<uint8_t>(value);
  };
  if constexpr (Type == WeightType::MXFP4) {
    // Half of a power of two, since the table's entries are doubled.
    const auto bf16 = static_cast<uint16_t>(source[0] < 2 ? 0x20 << source[0] : (source[0] - 1) << 7);
    std::memcpy(header + 2 * (index * kLanes + lane), &bf16, 2);
  } else if constexpr (Type == WeightType::NVFP4) {
    set_factor(0, byte_float(nvfp4_scale(source[index % 2 * 2])));
    set_factor(1, byte_float(nvfp4_scale(source[index % 2 * 2 + 1])));
  } else if constexpr (kForm.scaling == Scaling::Block) {
    copy_half(index, 0);
  } else if constexpr (Type == WeightType::IQ4_XS) {
    copy_half(0, 0);
    const int factor = (source[4 + index / 2] >> index % 2 * 4 & 15) | (source[2 + index / 4] >> index % 4 * 2 & 3)
                                                                           << 4;
    header[kVectorBytes + index * kLanes + lane] = static_cast<uint8_t>(factor - 32);
  } else if constexpr (Type == WeightType::Q2_K) {
    copy_half(0, 80);
    copy_half(1, 82);
    for (int which = 0; which < 2; ++which) set_factor(which, source[2 * index + which]);
  } else if constexpr (Type == WeightType::Q3_K) {
    copy_half(0, 108);
    for (int half = 2 * index; half < 2 * index + 2; ++half) {
      const int low = source[96 + half % 8] >> half / 8 * 4 & 15;
      set_factor(half % 2, (low | (source[104 + half % 4] >> half / 4 * 2 & 3) << 4) - 32);
    }
  } else if constexpr (kForm.scaling == Scaling::SuperHalves) {
    copy_half(0, 208);
    for (int which = 0; which < 2; ++which) set_factor(which, source[192 + 2 * index + which]);
  } else {
    copy_half(0, 0);
    copy_half(1, 2);
  }
  if constexpr (kForm.scaling == Scaling::SuperMin) write_factor_and_minimum(source, index, header, lane);
}

template <WeightType Type>
void pack_rows(const uint8_t* source, int rows, int columns, uint8_t* strip) {
  constexpr Form kForm = form_of(Type);
  constexpr SourceBlock kSource = source_block(Type);
  constexpr int kUnit = kForm.quantized() ? kBlockColumns : 1;
  constexpr int kRunColumns = 256;  // so that the bytes being written stay in the first-level cache
  const size_t row_bytes = source_row_bytes(Type, columns);
  for (int start = 0; start < columns; start += kRunColumns) {
    for (int row = 0; row < rows; ++row) {
      const int lane = row % kLanes;
      for (int column = start; column < std::min(columns, start + kRunColumns); column += kUnit) {
        const uint8_t* from = source + row * row_bytes + column / kSource.columns * kSource.bytes;
        uint8_t* group = strip + (size_t{2} * (column / kForm.group_columns()) + row / kLanes) * kForm.group_bytes();
        if constexpr (kForm.quantized()) {
          const int index = column / kBlockColumns % kForm.group_blocks();
          write_scales<Type>(from, index, group, lane);
          if constexpr (Type == WeightType::NVFP4)
            std::memcpy(group + sizeof(float) * lane, source + (row + 1) * row_bytes - sizeof(float), sizeof(float));
          write_codes<kForm.bits, kForm.low_bits()>(
              read_codes<Type>(from, index), group + kForm.header_bytes() + index * kForm.block_bytes() + 4 * lane);
        } else {
          std::memcpy(group + (lane * kForm.float_columns + column % kForm.float_columns) * kSource.bytes, from,
                      kSource.bytes);
        }
      }
    }
  }
}

// Moves the signs of each 32 weights to where one shift takes eight of them to the top bits of their codes.
void weave_signs(uint8_t* signs) {
  for (int block = 0; block < kSuperBlocks; ++block, signs += 4) {
    uint32_t woven = 0;
    for (int octet = 0; octet < 4; ++octet) {
      const uint32_t twice = signs[octet] * 0x4001U;
      woven |= ((twice | twice << 7) & 0x11111111U) << (3 - octet);
    }
    std::memcpy(signs, &woven, sizeof woven);
  }
}

void interleave_words(const Matrix& matrix, const uint8_t* source, int rows, uint8_t* strip) {
  const size_t bytes = source_block(matrix.type).bytes;
  const size_t groups = matrix.columns / kSuperColumns;
  for (int row = 0; row < rows; ++row) {
    for (size_t group = 0; group < groups; ++group, source += bytes) {
      uint8_t* lane = strip + (2 * group + row / kLanes) * bytes * kLanes + 2 * (row % kLanes);
      std::array<uint8_t, source_block(WeightType::IQ3_S).bytes> block{};  // the largest
      std::copy_n(source, bytes, block.begin());
      if (const int at = woven_signs_offset(matrix.type)) weave_signs(&block[at]);
      for (size_t at = 0; at < bytes; at += 2) std::memcpy(lane + at * kLanes, &block[at], 2);
    }
  }
}

}  // namespace

void pack_strip(const Matrix& matrix, int strip, const uint8_t* source, int rows) {
  if (is_lattice(matrix.type)) return interleave_words(matrix, source, rows, matrix.strip(strip));
  with_weight_type<WeightType::F32, WeightType::NVFP4>(matrix.type, [&](auto type) {
    pack_rows<decltype(type)::value>(source, rows, matrix.columns, matrix.strip(strip));
  });
}

}  // namespace llmsrv
