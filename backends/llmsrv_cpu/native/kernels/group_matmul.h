// K-quants times activations that have one scale for a group of 256 columns (see QuantGroup). A group's products are
// summed in integers with the factors of both sides, which is exact, and the groups as floats, in order.
#pragma once

#include "tile.h"

namespace llmsrv {
namespace {

// Whether an unpacked block has each factor at every shift, so that a token's shift costs only an address. With
// 512 bits, loads are scarcer than shifts.
constexpr bool kFactorsAtEveryShift = kRegs > 1;

// With 32 wide registers, it pays to take 8 tokens and keep some of their totals in memory, unless each block adds to
// the totals twice.
constexpr int group_tile_tokens(int parts) { return kQuantTileTokens == 6 && parts == 1 ? 8 : kQuantTileTokens; }

// One block of one panel, as it is packed.
template <WeightType Type>
struct PackedGroupBlock {
  static constexpr Form kForm = form_of(Type);
  static constexpr int kFactors = kForm.has_halves() ? 2 : 1;
  static constexpr int kParts = kForm.bits > 4 ? 2 : kFactors;  // the sum of each fits 16 bits
  static constexpr bool kHasZero = kForm.zero != 0;
  static constexpr int kRaised = Type == WeightType::Q3_K ? 3 : 0;  // its codes are shifted up, to have the same zero

  PanelBlock<Type> block;

  template <int Step>
  [[nodiscard]] LLMSRV_INLINE RegU operand(int reg) const {
    return block.template codes<Step, kRaised>(reg);
  }

  [[nodiscard]] LLMSRV_INLINE RegI factor(int which, int reg) const {
    return ShortDot::factor<kHasZero>(block.factor(which, reg));  // the types with a zero have signed factors
  }

  [[nodiscard]] LLMSRV_INLINE RegI shifted_factor(int which, int reg, const QuantGroup& x, size_t index) const {
    return ShortDot::shifted(factor(which, reg), x.shifts[index]);
  }
};

// One group of one panel, as it is packed.
template <WeightType Type>
struct PackedGroup {
  using Block = PackedGroupBlock<Type>;
  // The minimums go in pairs: of two blocks, or of a block's two halves.
  static constexpr int kMinimumPairs = Block::kHasZero ? 0 : kSuperBlocks * Block::kFactors / 2;

  const uint8_t* header;

  [[nodiscard]] LLMSRV_INLINE Block block(size_t index) const { return {{header, index}}; }

  [[nodiscard]] LLMSRV_INLINE RegI minimums(size_t pair, int reg) const {
    if constexpr (Block::kFactors == 1)
      return reg_load_i8_pairs(block(2 * pair).block.minimums() + 2 * reg * kRegLanes);
    const PanelBlock<Type> own = block(pair).block;
    return (RegI)(((RegU)own.minimum_factor(0, reg) & 0xFFFFU) | (RegU)own.minimum_factor(1, reg) << 16);
  }

  [[nodiscard]] LLMSRV_INLINE Vec scale() const {
    return Block::kRaised ? load_f16(header) * splat(1.0F / (1 << Block::kRaised)) : load_f16(header);
  }
  [[nodiscard]] LLMSRV_INLINE Vec minimum_scale() const { return load_f16(header + kHalfVectorBytes); }
};

template <int Factors, int Parts, bool HasZero>
struct UnpackedGroupBlock : UnpackedCodes {
  static constexpr int kFactors = Factors, kParts = Parts;
  static constexpr bool kHasZero = HasZero;
  static constexpr int kShifts = kFactorsAtEveryShift ? kMostGroupShift + 1 : 1;

  RegI factors[Factors][kShifts][kRegs];

  template <class Block>
  LLMSRV_INLINE void fill(const Block& block) {
    fill_codes(block);
    repeat_grid<Factors, kRegs>([&](int which, int r) LLMSRV_LAMBDA {
      const RegI factor = block.factor(which, r);
      repeat<kShifts>([&](int shift) LLMSRV_LAMBDA {
        factors[which][shift][r] = shift ? ShortDot::shifted(factor, ShortDot::shift_by(shift)) : factor;
      });
    });
  }

  [[nodiscard]] LLMSRV_INLINE RegI shifted_factor(int which, int reg, const QuantGroup& x, size_t index) const {
    const RegI& first = factors[which][0][reg];
    if constexpr (!kFactorsAtEveryShift) return ShortDot::shifted(first, x.shifts[index]);
    return load<RegI>(reinterpret_cast<const uint8_t*>(&first) + size_t{8} * x.places[index]);
  }
};

template <int MinimumPairs>
struct UnpackedGroup {
  static constexpr int kMinimumPairs = MinimumPairs;

  RegI pairs[greater(1, MinimumPairs)][kRegs];
  float scales[2][kLanes];

  template <class Group>
  LLMSRV_INLINE void fill(const Group& group) {
    store_f32(scales[0], group.scale());
    store_f32(scales[1], group.minimum_scale());
    repeat_grid<MinimumPairs, kRegs>([&](int pair, int r) LLMSRV_LAMBDA { pairs[pair][r] = group.minimums(pair, r); });
  }

  [[nodiscard]] LLMSRV_INLINE RegI minimums(int pair, int reg) const { return pairs[pair][reg]; }
  [[nodiscard]] LLMSRV_INLINE Vec scale() const { return load_f32(scales[0]); }
  [[nodiscard]] LLMSRV_INLINE Vec minimum_scale() const { return load_f32(scales[1]); }
};

// Adds block `index` of a group. Meanwhile it prefetches AheadBytes at `ahead`.
template <int AheadBytes, class Block, int Columns, int Tokens>
LLMSRV_INLINE void add_group_block(const Block* weights, const QuantGroup* x, size_t index, Ahead ahead,
                                   RegI (&totals)[Columns][Tokens]) {
  constexpr int kPartSteps = kSteps / Block::kParts;
  const int8_t* first_codes = x->codes + index * kBlockColumns;
  const auto codes = [first_codes](int t) LLMSRV_LAMBDA { return first_codes + t * sizeof(QuantGroup); };
  unroll<Block::kParts>([&](auto part) LLMSRV_LAMBDA {
    constexpr int kPart = decltype(part)::value;
    ShortDot dots[Columns][Tokens];
    repeat_grid<Tokens, Columns>([&](int t, int column) LLMSRV_LAMBDA {
      dots[column][t].start(Block::kHasZero ? RegI{} + x[t].initials[2 * index + kPart] : reg_zero());
    });
    add_steps<kPart * kPartSteps, kPartSteps, AheadBytes>(weights, codes, ahead, dots);
    repeat_grid<Tokens, Columns>([&](int t, int column) LLMSRV_LAMBDA {
      const RegI factor = weights[column / kRegs].shifted_factor(kPart % Block::kFactors, column % kRegs, x[t], index);
      totals[column][t] = dots[column][t].add_to(totals[column][t], factor);
    });
  });
}

// Adds the minimums to a group's totals, and those to the sums in `out`.
template <class Group, int Columns, int Tokens>
LLMSRV_INLINE void finish_group(const Group* groups, const QuantGroup* x, const RegI (&totals)[Columns][Tokens],
                                float* out) {
  constexpr int kPairs = Group::kMinimumPairs;
  constexpr int kAtOnce = kRegs == 1 ? Columns : 1;  // they share each token's sums, if the registers allow
  repeat<Columns / kAtOnce>([&](int pass) LLMSRV_LAMBDA {
    RegI factors[kAtOnce][greater(1, kPairs)];
    RegF scales[kAtOnce], minimum_scales[kAtOnce];
    repeat<kAtOnce>([&](int c) LLMSRV_LAMBDA {
      const Group& group = groups[(pass * kAtOnce + c) / kRegs];
      const int r = (pass * kAtOnce + c) % kRegs;
      repeat<kPairs>([&](int pair) LLMSRV_LAMBDA { factors[c][pair] = group.minimums(pair, r); });
      scales[c] = group.scale().reg[r];
      minimum_scales[c] = group.minimum_scale().reg[r];
    });
    repeat<Tokens>([&](int t) LLMSRV_LAMBDA {
      const int16_t* sums = kPairs == kSuperBlocks ? x[t].half_sums : x[t].sums;
      RegI minimums[kAtOnce] = {};
      repeat_grid<kPairs, kAtOnce>([&](int pair, int c) LLMSRV_LAMBDA {
        minimums[c] = reg_add_products_i16(minimums[c], factors[c][pair], RegI{} + load<int32_t>(sums + 2 * pair));
      });
      const RegF scale = reg_splat(x[t].scale);
      repeat<kAtOnce>([&](int c) LLMSRV_LAMBDA {
        const int column = pass * kAtOnce + c;
        RegF dot = reg_to_float(totals[column][t]) * scales[c];
        if (kPairs > 0) dot = reg_fma(reg_to_float(minimums[c]), minimum_scales[c], dot);
        float* sum = out + t * kStripRows + column * kRegLanes;
        store(sum, reg_fma(dot, scale, load<RegF>(sum)));
      });
    });
  });
}

// Prefetches what is read of a token's group. The groups of a wide matrix overflow the second-level cache.
template <class Block>
LLMSRV_INLINE void prefetch_group(const QuantGroup* x) {
  constexpr int kBytes = Block::kFactors == 1 ? offsetof(QuantGroup, initials) : sizeof(QuantGroup);
  repeat<kBytes / kVectorBytes>(
      [&](int line)
          LLMSRV_LAMBDA { __builtin_prefetch(reinterpret_cast<const uint8_t*>(x) + line * kVectorBytes, 0, 3); });
}

// A few tokens wait for memory, and prefetch a line at a time. More have time to spare, and share the prefetching.
template <WeightType Type, int Panels, int Tokens>
__attribute__((noinline)) void packed_group_tile(const uint8_t* header, const QuantGroup* x, Prefetcher ahead,
                                                 float* out) {
  constexpr Form kForm = form_of(Type);
  constexpr int kAheadBytes = Tokens <= kMostWaitingTokens ? Panels * kForm.block_bytes() : 0;
  if constexpr (kAheadBytes > 0) {
    ahead.place().prefetch_lines<Panels * kForm.header_bytes() / kVectorBytes>();
    ahead.at += Panels * kForm.header_bytes();
  }
  PackedGroup<Type> groups[Panels];
  repeat<Panels>([&](int p) LLMSRV_LAMBDA { groups[p] = {header + p * kForm.group_bytes()}; });
  RegI totals[Panels * kRegs][Tokens] = {};
#pragma GCC unroll 1
  for (size_t index = 0; index < kSuperBlocks; ++index, ahead.at += kAheadBytes) {
    if constexpr (kAheadBytes == 0) ahead.advance_lines();
    PackedGroupBlock<Type> weights[Panels];
    repeat<Panels>([&](int p) LLMSRV_LAMBDA { weights[p] = groups[p].block(index); });
    add_group_block<kAheadBytes>(weights, x, index, ahead.place(), totals);
  }
  finish_group(groups, x, totals, out);
}

// Memory is fastest when it is read in strict order, so all the tokens take a group before any takes the next.
template <WeightType Type>
void packed_group_matmul(const uint8_t* strip, int columns, const MatmulInput& input, float* out) {
  constexpr int kGroupBytes = form_of(Type).group_bytes();
  constexpr int kMostTokens = kMostPackedTokens == 1 ? 1 : group_tile_tokens(PackedGroupBlock<Type>::kParts);
  const int tiles = ceil_div(input.tokens, kMostTokens);
  const int least = input.tokens / tiles;
  const int longer = input.tokens % tiles;
  const int pace = line_pace(2 * kGroupBytes, tiles * kSuperBlocks * 2 / panels_for(kMostTokens));
  std::memset(out, 0, sizeof(float) * input.tokens * kStripRows);
  const QuantGroup* x = input.groups;
  for (int column = 0; column < columns; column += kSuperColumns, strip += 2 * kGroupBytes, x += input.group_stride) {
    const uint8_t* ahead = tiles == 1 ? strip : strip + 2 * kGroupBytes;  // the first tile reads the whole group
    for (int tile = 0, token = 0; tile < tiles; ++tile) {
      const int tokens = least + (tile < longer ? 1 : 0);
      with_count<kMostTokens>(tokens, [&](auto count) LLMSRV_LAMBDA {
        constexpr int kTokens = decltype(count)::value;
        constexpr int kPanels = kTokens == 1 ? 1 : panels_for(kTokens);
        prefetch_wanted(input, token, kTokens, column / kSuperColumns, columns / kSuperColumns);
#pragma GCC unroll 1
        for (int panel = 0; panel < 2; panel += kPanels) {
          const uint8_t* header = strip + panel * kGroupBytes;
          packed_group_tile<Type, kPanels, kTokens>(header, x + token,
                                                    {kTokens <= kMostWaitingTokens ? header : ahead, pace, input.leads},
                                                    out + token * kStripRows + panel * kLanes);
          ahead += pace * kSuperBlocks;
        }
      });
      token += tokens;
    }
  }
}

// Each block is stored for two panels in turn.
template <class Block, class Group, int Panels, int Tokens>
__attribute__((noinline)) void unpacked_group_tile(const Block* weights, const Group* groups, const QuantGroup* x,
                                                   Prefetcher& prefetcher, float* out) {
  Prefetcher ahead = prefetcher;
  RegI totals[Panels * kRegs][Tokens] = {};
#pragma GCC unroll 1
  for (size_t index = 0; index < kSuperBlocks; ++index, weights += 2) {
    ahead.advance_far();
    if (index < Tokens) prefetch_group<Block>(x + Tokens + index);  // for the next tile
    add_group_block<0>(weights, x, index, {}, totals);
  }
  finish_group(groups, x, totals, out);
  prefetcher = ahead;
}

// It takes the tokens in pairs, so an odd number of them needs room for one more, in `input` and in `out`.
template <WeightType Type>
void unpacked_group_matmul(const uint8_t* strip, int columns, const MatmulInput& input, float* out) {
  using Packed = PackedGroupBlock<Type>;
  using Block = UnpackedGroupBlock<Packed::kFactors, Packed::kParts, Packed::kHasZero>;
  using Group = UnpackedGroup<PackedGroup<Type>::kMinimumPairs>;
  constexpr int kGroupBytes = form_of(Type).group_bytes();
  constexpr int kMostTokens = group_tile_tokens(Block::kParts);
  const int passes = ceil_div(input.tokens, kMostTokens) * 2 / panels_for(kMostTokens);
  Block blocks[2 * kSuperBlocks];
  Group groups[2];
  std::memset(out, 0, sizeof(float) * round_up(input.tokens, 2) * kStripRows);
  const QuantGroup* x = input.groups;
  for (int column = 0; column < columns; column += kSuperColumns, strip += 2 * kGroupBytes, x += input.group_stride) {
#pragma GCC unroll 1
    for (int panel = 0; panel < 2; ++panel) {
      const PackedGroup<Type> group{strip + panel * kGroupBytes};
      groups[panel].fill(group);
#pragma GCC unroll 1
      for (int index = 0; index < kSuperBlocks; ++index) blocks[2 * index + panel].fill(group.block(index));
    }
    Prefetcher ahead{strip + kLongLead, line_pace(2 * kGroupBytes, passes * kSuperBlocks)};
    for (int token = 0; token < input.tokens; token += kMostTokens) {
      with_count<kMostTokens / 2>(ceil_div(lesser(kMostTokens, input.tokens - token), 2), [&](auto count) LLMSRV_LAMBDA {
        constexpr int kTokens = 2 * decltype(count)::value;
        prefetch_wanted(input, token, kTokens, column / kSuperColumns, columns / kSuperColumns);
        for_each_pass<kTokens>([&](auto panels, int panel) LLMSRV_LAMBDA {
          unpacked_group_tile<Block, Group, decltype(panels)::value, kTokens>(
              blocks + panel, groups + panel, x + token, ahead, out + token * kStripRows + panel * kLanes);
        });
      });
    }
  }
}

}  // namespace
}  // namespace llmsrv
