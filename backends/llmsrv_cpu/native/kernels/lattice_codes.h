// Expands the IQ1, IQ2 and IQ3 types to the 4-bit form of WeightType::Widened, with a row in each lane.
#pragma once

#include "../kernels.h"
#include "block_matmul.h"
#include "lattice_points.h"

namespace llmsrv {
namespace {

// One register's rows of a block of the file. Offsets are those within the file's block.
struct LatticeRows {
  const uint8_t* first;

  [[nodiscard]] LLMSRV_INLINE RegU word(unsigned offset) const { return reg_load_u16(first + offset * kLanes); }
  [[nodiscard]] LLMSRV_INLINE RegU two_words(unsigned offset) const { return word(offset) | word(offset + 2) << 16; }
  // The field must lie within one word.
  [[nodiscard]] LLMSRV_INLINE RegU field(unsigned offset, unsigned index, unsigned bits) const {
    return word(offset + index * bits / 16 * 2) >> index * bits % 16 & ((1U << bits) - 1);
  }
};

// From 7 signs to the top bits of 8 codes. The eighth is the parity of the others.
LLMSRV_INLINE RegU spread_signs(RegU signs) {
  signs &= 127U;
  signs |= signs << 14;
  signs = (signs | signs << 7) & 0x11111111U;
  signs |= signs * 0x11111111U & 0x10000000U;
  return signs << 3;
}

// Point `which` of a block. It stands for four weights in IQ3, and otherwise for eight.
template <WeightType Type>
LLMSRV_INLINE RegU point_number(LatticeRows rows, unsigned block, unsigned which) {
  using enum WeightType;
  const unsigned index = points_in_block(Type) * block + which;
  if constexpr (Type == IQ1_S) return rows.field(2, index, 8) | (rows.word(34 + 2 * block) >> 3 * which & 7U) << 8;
  if constexpr (Type == IQ1_M) return rows.field(0, index, 8) | (rows.field(32, index, 4) & 7U) << 8;
  if constexpr (Type == IQ2_XXS) return rows.field(2 + 8 * block, which, 8);
  if constexpr (Type == IQ2_XS) return rows.word(2 + 2 * index) & 511U;
  if constexpr (Type == IQ2_S) return rows.field(2, index, 8) | rows.field(66, index, 2) << 8;
  if constexpr (Type == IQ3_XXS) return rows.field(2, index, 8);
  return rows.field(2, index, 8) | rows.field(66, index, 1) << 8;
}

// The top bits of the codes of eight weights. In place of signs, IQ1 has a bit that lowers them all by an eighth
// instead of raising them.
template <WeightType Type>
LLMSRV_INLINE RegU sign_bits(LatticeRows rows, unsigned block, unsigned octet) {
  using enum WeightType;
  const unsigned index = 4 * block + octet;
  if constexpr (Type == IQ1_S) return -(rows.word(34 + 2 * block) >> 15) & 0x88888888U;
  if constexpr (Type == IQ1_M) return -(rows.field(32, index, 4) >> 3) & 0x88888888U;
  if constexpr (Type == IQ2_XXS) return spread_signs(rows.two_words(6 + 8 * block) >> 7 * octet);
  if constexpr (Type == IQ2_XS) return spread_signs(rows.word(2 + 2 * index) >> 9);
  if constexpr (Type == IQ3_XXS) return spread_signs(rows.two_words(66 + 4 * block) >> 7 * octet);
  return rows.two_words(woven_signs_offset(Type) + 4 * block) << octet & 0x88888888U;
}

// Stores one register's rows of a block's codes. The stores come last, since the compiler reads the rows again after
// each.
template <WeightType Type>
LLMSRV_INLINE void store_codes(LatticeRows rows, const LatticePoints<Type>& points, unsigned block, uint8_t* codes) {
  RegU octets[4];
  repeat<points_in_block(Type) / 2>([&](int pair) LLMSRV_LAMBDA {
    const auto [first, second] =
        points.two(point_number<Type>(rows, block, 2 * pair), point_number<Type>(rows, block, 2 * pair + 1), pair);
    if constexpr (points_in_block(Type) == 8) {
      octets[pair] = first | second << 4;
    } else {
      octets[2 * pair] = first;
      octets[2 * pair + 1] = second;
    }
  });
  repeat<4>([&](int octet) LLMSRV_LAMBDA { octets[octet] |= sign_bits<Type>(rows, block, octet); });
  repeat<4>([&](int octet) LLMSRV_LAMBDA { store(codes + octet * kVectorBytes, octets[octet]); });
}

// The scale's factor for a half block is 2 * step + 1.
template <WeightType Type>
LLMSRV_INLINE RegU scale_step(LatticeRows rows, unsigned block, unsigned half) {
  using enum WeightType;
  if constexpr (Type == IQ1_S) return rows.word(34 + 2 * block) >> 12 & 7U;
  if constexpr (Type == IQ1_M) return rows.word(48 + block / 2 * 2) >> (block % 2 * 2 + half) * 3 & 7U;
  if constexpr (Type == IQ2_XXS) return rows.word(8 + 8 * block) >> 12;
  if constexpr (Type == IQ2_XS) return rows.field(66, 2 * block + half, 4);
  if constexpr (Type == IQ2_S) return rows.field(74, 2 * block + half, 4);
  if constexpr (Type == IQ3_XXS) return rows.word(68 + 4 * block) >> 12;
  return rows.field(106, block, 4);
}

// Calls use(block) as each is done.
template <WeightType Type, class Use>
LLMSRV_INLINE void widen_group(const uint8_t* source, const uint8_t* lattice, const LatticePoints<Type>& points,
                               const uint8_t* ahead, uint8_t* group, const Use& use) {
  constexpr Form kForm = form_of(WeightType::Widened);
  constexpr int kAheadBytes = source_block(Type).bytes * kLanes / kSuperBlocks;
  for (int lane = 0; lane < kLanes; ++lane) {
    unsigned scale = Type == WeightType::IQ1_M ? 0 : load<uint16_t>(source + 2 * lane);
    for (int part = 0; part < 4 && Type == WeightType::IQ1_M; ++part)
      scale |= load<uint16_t>(source + (48 + 2 * part) * kLanes + 2 * lane) >> 12 << 4 * part;
    store(group + 2 * lane, static_cast<uint16_t>(scale));
  }
  std::memcpy(group + kHalfVectorBytes, lattice, kCodebookBytes);
#pragma GCC unroll 1
  for (unsigned block = 0; block < kSuperBlocks; ++block, ahead += kAheadBytes) {
    for (int at = 0; at < kAheadBytes; at += kVectorBytes) __builtin_prefetch(ahead + at, 0, 2);
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; lane += kRegLanes) {
      const LatticeRows rows{source + 2 * lane};
      repeat<2>([&](int half) LLMSRV_LAMBDA {
        const RegU step = scale_step<Type>(rows, block, half);
        reg_store_i8(group + kVectorBytes + (2 * block + half) * kLanes + lane, (RegI)(step + step + 1U));
      });
      store_codes(rows, points, block, group + kForm.header_bytes() + block * kForm.block_bytes() + 4 * lane);
    }
    use(block);
  }
}

void widen_lattice(const Matrix& matrix, int strip, uint8_t* widened) {
  with_weight_type<WeightType::IQ1_S, WeightType::IQ3_S>(matrix.type, [&](auto type) {
    constexpr WeightType kType = decltype(type)::value;
    const LatticePoints<kType> points(matrix.lattice + kCodebookBytes);
    const size_t lead = matrix.strip_bytes();
    for (const uint8_t *at = matrix.strip(strip), *end = at + lead; at < end;
         at += source_block(kType).bytes * kLanes) {
      widen_group<kType>(at, matrix.lattice, points, at + lead, widened, [](unsigned /*block*/) {});
      widened += form_of(WeightType::Widened).group_bytes();
    }
  });
}

// For one token. Each block is multiplied while it is still in the first-level cache.
void stream_lattice(const Matrix& matrix, int strip, const QuantBlock* x, float* out) {
  std::memset(out, 0, sizeof(float) * kStripRows);
  with_weight_type<WeightType::IQ1_S, WeightType::IQ3_S>(matrix.type, [&](auto type) {
    constexpr WeightType kType = decltype(type)::value;
    const LatticePoints<kType> points(matrix.lattice + kCodebookBytes);
    const size_t lead = matrix.strip_bytes();
    const uint8_t* at = matrix.strip(strip);
    alignas(kVectorBytes) uint8_t group[form_of(WeightType::Widened).group_bytes()];
    for (int turn = 0; turn < 2 * matrix.columns / kSuperColumns; ++turn, at += source_block(kType).bytes * kLanes) {
      const QuantBlock* own = x + turn / 2 * kSuperBlocks * kQuantTileTokens;
      Vec sums[1][1];
      load_sums(sums, out + turn % 2 * kLanes);
      widen_group<kType>(at, matrix.lattice, points, at + lead, group, [&](unsigned block) LLMSRV_LAMBDA {
        const PanelBlock<WeightType::Widened> weights{group, block};
        add_block<0>(&weights, own + block * kQuantTileTokens, {}, sums);
      });
      store_sums(sums, out + turn % 2 * kLanes);
    }
  });
}

}  // namespace
}  // namespace llmsrv
