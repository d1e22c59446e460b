#include "lattice.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "memory.h"

namespace llmsrv {
namespace {

using enum WeightType;

constexpr Form kForm = form_of(Widened);
constexpr uint32_t kEachByte = 0x01010101;

template <class T>
T read(const uint8_t* from, int index = 0) {
  T value;
  std::memcpy(&value, from + index * sizeof(T), sizeof value);
  return value;
}

// Seven signs imply the eighth.
unsigned with_parity(unsigned signs) { return (signs & 127) | (std::popcount(signs & 127) & 1) << 7; }

// Eight weights: four coordinates at each of two places of the lattice, and what turns them into codes.
struct Octet {
  unsigned first, second;
  unsigned signs;  // a bit for each; for IQ1, one bit that lowers them all by an eighth instead of raising them
  unsigned step;   // the scale's odd factor is 2 * step + 1
};

template <WeightType Type>
Octet read_octet(const uint8_t* source, int block, int octet) {
  const int index = 4 * block + octet;
  const auto point = [](unsigned number, unsigned signs, unsigned step) {
    return Octet{2 * number, 2 * number + 1, signs, step};
  };
  const auto nibble = [source](int offset, int at) -> unsigned { return source[offset + at / 2] >> at % 2 * 4 & 15; };
  if constexpr (Type == IQ1_S) {
    const unsigned high = read<uint16_t>(source + 34, block);
    return point(source[2 + index] | (high >> 3 * octet & 7) << 8, high >> 15, high >> 12 & 7);
  } else if constexpr (Type == IQ1_M) {
    const unsigned high = nibble(32, index);
    return point(source[index] | (high & 7) << 8, high >> 3,
                 read<uint16_t>(source + 48, index / 8) >> index / 2 % 4 * 3 & 7);
  } else if constexpr (Type == IQ2_XXS) {
    const auto rest = read<uint32_t>(source + 6, 2 * block);
    return point(source[2 + 8 * block + octet], with_parity(rest >> 7 * octet), rest >> 28);
  } else if constexpr (Type == IQ2_XS) {
    const unsigned both = read<uint16_t>(source + 2, index);
    return point(both & 511, with_parity(both >> 9), nibble(66, index / 2));
  } else if constexpr (Type == IQ2_S) {
    return point(source[2 + index] | (source[66 + block] >> 2 * octet & 3) << 8, source[34 + index],
                 nibble(74, index / 2));
  } else if constexpr (Type == IQ3_XXS) {
    const auto rest = read<uint32_t>(source + 66, block);
    return {source[2 + 2 * index], source[3 + 2 * index], with_parity(rest >> 7 * octet), rest >> 28};
  } else {
    const unsigned high = source[66 + block] >> 2 * octet;
    return {source[2 + 2 * index] | (high & 1) << 8, source[3 + 2 * index] | (high & 2) << 7, source[74 + index],
            nibble(106, block)};
  }
}

template <WeightType Type>
uint32_t codes_of(uint32_t coordinates, unsigned signs, int half) {
  if constexpr (Type <= IQ1_M) return 8 * coordinates + (kForm.zero - 7 - 2 * signs) * kEachByte;
  const uint32_t negative = ((signs >> 4 * half & 15) * 0x204081U & kEachByte) * 255;  // spreads bits over bytes
  return kForm.zero * kEachByte + coordinates - 2 * (coordinates & negative);
}

template <WeightType Type>
uint16_t read_scale(const uint8_t* source) {
  if constexpr (Type != IQ1_M) return read<uint16_t>(source);
  unsigned scale = 0;
  for (int part = 0; part < 4; ++part) scale |= read<uint16_t>(source + 48, part) >> 12 << 4 * part;
  return static_cast<uint16_t>(scale);
}

template <WeightType Type>
void widen_group(const uint8_t* __restrict source, const uint8_t* __restrict lattice, int lane,
                 uint8_t* __restrict group) {
  const uint16_t scale = read_scale<Type>(source);
  std::memcpy(group + 2 * lane, &scale, 2);
  for (int block = 0; block < kForm.group_blocks(); ++block) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) {
      const Octet octet = read_octet<Type>(source, block, part);
      if (part % 2 == 0) group[kVectorBytes + (2 * block + part / 2) * kLanes + lane] = 2 * octet.step + 1;
      uint8_t* to = group + kForm.header_bytes() + block * kForm.block_bytes() + 2 * part * kVectorBytes + 4 * lane;
      for (int half = 0; half < 2; ++half) {
        const auto place = static_cast<int>(half ? octet.second : octet.first);
        const uint32_t codes = codes_of<Type>(read<uint32_t>(lattice, place), octet.signs, half);
        std::memcpy(to + half * kVectorBytes, &codes, 4);
      }
    }
  }
}

// Rows `first` to `stop` of a strip, as a matrix that lasts until this thread's next call.
Matrix widen(const Matrix& matrix, int strip, int first, int stop) {
  thread_local Region scratch;
  scratch.reserve(kForm.strip_bytes(matrix.columns));
  const int groups = matrix.columns / kSuperColumns;
  with_weight_type<IQ1_S, IQ3_S>(matrix.type, [&](auto type) {
    constexpr WeightType kType = decltype(type)::value;
    for (int group = 0; group < groups; ++group) {
      for (int row = first; row < stop; ++row) {
        widen_group<kType>(matrix.strip(strip) + (row * groups + group) * source_block(kType).bytes, matrix.lattice,
                           row % kLanes, scratch.data() + (2 * group + row / kLanes) * kForm.group_bytes());
      }
    }
  });
  return {Widened, kStripRows, matrix.columns, scratch.data()};
}

// Whole codes and factors leave a power of two over.
void finish(WeightType type, int count, float* values) {
  if (type == IQ3_S) return;
  std::transform(values, values + count, values,
                 [unit = type == IQ3_XXS ? 0.25F : 0.125F](float x) { return x * unit; });
}

}  // namespace

size_t lattice_bytes(WeightType type) {
  constexpr size_t kBytes[] = {16384, 16384, 2048, 4096, 8192, 1024, 2048};
  return is_lattice(type) ? kBytes[static_cast<int>(type) - static_cast<int>(IQ1_S)] : 0;
}

void lattice_matmul(const Kernels& kernels, const Matrix& matrix, int strip, const MatmulInput& input, float* out) {
  kernels.matmul(widen(matrix, strip, 0, kStripRows), 0, input, matrix.strip(strip + 1), out);
  finish(matrix.type, input.tokens * kStripRows, out);
}

void lattice_row(const Kernels& kernels, const Matrix& matrix, int row, float* out) {
  const int own = row % kStripRows;
  kernels.matrix_row(widen(matrix, row / kStripRows, own, own + 1), own, out);
  finish(matrix.type, matrix.columns, out);
}

}  // namespace llmsrv
