// Quantized weights times activations that have a scale for each block. A block's products are summed in integers,
// which is exact, and the blocks as floats, in order.
#pragma once

#include "tile.h"

namespace llmsrv {
namespace {

// One block of one panel. Types that differ only in how they are packed share it, and so share their tiles.
template <int DotBits, int Zero, int Parts, bool HasMinimum>
struct UnpackedBlock : UnpackedCodes {
  static constexpr int kDotBits = DotBits, kZero = Zero, kParts = Parts;
  static constexpr bool kHasMinimum = HasMinimum;

  float scales[Parts][kLanes], minimums[kLanes];

  template <class Block>
  LLMSRV_INLINE void fill(const Block& block) {
    fill_codes(block);
    repeat<Parts>([&](int part) LLMSRV_LAMBDA { store_f32(scales[part], block.scale(part)); });
    if constexpr (HasMinimum) store_f32(minimums, block.minimum());
  }

  [[nodiscard]] LLMSRV_INLINE Vec scale(int part) const { return load_f32(scales[part]); }
  [[nodiscard]] LLMSRV_INLINE Vec minimum() const { return load_f32(minimums); }
};

// Meanwhile it prefetches AheadBytes at `ahead`.
template <int AheadBytes, class Block, int Panels, int Tokens>
LLMSRV_INLINE void add_block(const Block* weights, const QuantBlock* x, Ahead ahead, Vec (&sums)[Panels][Tokens]) {
  constexpr unsigned kZero = Block::kDotBits == 8 ? kSignedBias : Block::kZero;
  constexpr int kPartSteps = kSteps / Block::kParts;
  unroll<Block::kParts>([&](auto part) LLMSRV_LAMBDA {
    constexpr int kPart = decltype(part)::value;
    Dot<Block::kDotBits> dots[Panels * kRegs][Tokens];
    repeat_grid<Tokens, Panels * kRegs>([&](int t, int column) LLMSRV_LAMBDA {
      dots[column][t].start((RegI)((RegU)(RegI{} + x[t].negated_sum[Block::kParts == 2 ? kPart : 2]) * kZero));
    });
    const auto codes = [x](int t) LLMSRV_LAMBDA { return x[t].codes; };
    add_steps<kPart * kPartSteps, kPartSteps, AheadBytes>(weights, codes, ahead, dots);
    repeat<Panels>([&](int p) LLMSRV_LAMBDA {
      const Vec scale = weights[p].scale(kPart);
      repeat<Tokens>([&](int t) LLMSRV_LAMBDA {
        const Vec dot = LLMSRV_EACH(reg_to_float(dots[p * kRegs + r][t].finish())) * scale;
        sums[p][t] = fma(dot, splat(x[t].scale), sums[p][t]);
      });
    });
  });
  if constexpr (Block::kHasMinimum) {
    repeat<Panels>([&](int p) LLMSRV_LAMBDA {
      const Vec minimum = weights[p].minimum();
      repeat<Tokens>([&](int t) LLMSRV_LAMBDA { sums[p][t] = fma(minimum, splat(x[t].total), sums[p][t]); });
    });
  }
}

// One token waits only for memory, which is fastest when it is read in strict order: so the panels take turns.
template <WeightType Type>
__attribute__((noinline)) void block_stream(const uint8_t* group, int blocks, const QuantBlock* x, const Leads* leads,
                                            float* out) {
  static constexpr Form kForm = form_of(Type);
  Vec sums[2][1][1] = {};
  for (int first = 0; first < blocks; first += kForm.group_blocks()) {
    const int count = kForm.has_whole_groups() ? kForm.group_blocks() : lesser(kForm.group_blocks(), blocks - first);
    repeat<2>([&](int p) LLMSRV_LAMBDA {
      Ahead(group, leads).prefetch_lines<kForm.header_bytes() / kVectorBytes>();
#pragma GCC unroll 1
      for (int index = 0; index < count; ++index) {
        const Ahead ahead(group + kForm.header_bytes() + index * kForm.block_bytes(), leads);
        const PanelBlock<Type> weights{group, static_cast<size_t>(index)};
        add_block<kForm.block_bytes()>(&weights, x + (first + index) * kQuantTileTokens, ahead, sums[p]);
      }
      group += kForm.group_bytes();
    });
  }
  store_sums(sums[0], out);
  store_sums(sums[1], out + kLanes);
}

template <WeightType Type, int Panels, int Tokens>
__attribute__((noinline)) void packed_block_tile(const uint8_t* panel, int blocks, const QuantBlock* x,
                                                 Prefetcher ahead, float* out) {
  using Block = PanelBlock<Type>;
  Vec sums[Panels][Tokens] = {};
  for (int block = 0; block < blocks; ++block, x += kQuantTileTokens, ahead.at += ahead.pace) {
    Block weights[Panels];
    repeat<Panels>([&](int p) LLMSRV_LAMBDA { weights[p] = Block::at(panel, p, block); });
    add_block<Panels * Block::kForm.group_bytes() / Block::kForm.group_blocks()>(weights, x, ahead.place(), sums);
  }
  store_sums(sums, out);
}

template <WeightType Type>
void packed_block_matmul(const uint8_t* strip, int columns, const MatmulInput& input, const uint8_t* next, float* out) {
  static constexpr Form kForm = form_of(Type);
  const int blocks = columns / kBlockColumns;
  const int tiles = ceil_div(input.tokens, kQuantTileTokens);
  // One pass over the strip reads just ahead of itself. Several share the reading of the next strip.
  Prefetcher ahead{tiles == 1 && panels_for(input.tokens) == 2 ? strip : next, 0, input.leads};
  for (int token = 0; token < input.tokens; token += kQuantTileTokens, out += kQuantTileTokens * kStripRows) {
    const QuantBlock* x = input.blocks + token * blocks;
    with_count<kMostPackedTokens>(lesser(kQuantTileTokens, input.tokens - token), [&](auto count) LLMSRV_LAMBDA {
      constexpr int kTokens = decltype(count)::value;
      if constexpr (kTokens == 1) {
        block_stream<Type>(strip, blocks, x, input.leads, out);
      } else {
        for_each_pass<kTokens>([&](auto panels, int panel) LLMSRV_LAMBDA {
          ahead.pace = panels * kForm.group_bytes() / kForm.group_blocks() / tiles;
          packed_block_tile<Type, decltype(panels)::value, kTokens>(strip + panel * kForm.group_bytes(), blocks, x,
                                                                    ahead, out + panel * kLanes);
          ahead.at += ahead.pace * blocks;
        });
      }
    });
  }
}

// Carries the sums in `out` on over more blocks. Each is stored for two panels in turn.
template <class Block, int Panels>
__attribute__((noinline)) void unpacked_block_tile(const Block* weights, int blocks, const QuantBlock* x,
                                                   Prefetcher& prefetcher, float* out) {
  Prefetcher ahead = prefetcher;
  Vec sums[Panels][kQuantTileTokens];
  load_sums(sums, out);
  for (int block = 0; block < blocks; ++block, x += kQuantTileTokens, weights += 2) {
    ahead.advance_far();
    add_block<0>(weights, x, {}, sums);
  }
  store_sums(sums, out);
  prefetcher = ahead;
}

// For whole tiles of tokens.
template <WeightType Type>
void unpacked_block_matmul(const uint8_t* strip, int columns, const MatmulInput& input, float* out) {
  using Packed = PanelBlock<Type>;
  using Block = UnpackedBlock<Packed::kDotBits, Packed::kZero, Packed::kParts, Packed::kHasMinimum>;
  constexpr int kRunBytes = Packed::kForm.strip_bytes(kSuperColumns);
  const int blocks = columns / kBlockColumns;
  const int passes = input.tokens / kQuantTileTokens * 2 / panels_for(kQuantTileTokens);
  Block run[2 * kSuperBlocks];
  std::memset(out, 0, sizeof(float) * input.tokens * kStripRows);
  for (int first = 0; first < blocks; first += kSuperBlocks, strip += kRunBytes) {
    const int count = lesser(kSuperBlocks, blocks - first);
#pragma GCC unroll 1
    for (int index = 0; index < 2 * count; ++index) run[index].fill(Packed::at(strip, index % 2, index / 2));
    Prefetcher ahead{strip + kLongLead, line_pace(kRunBytes, passes * kSuperBlocks)};
    for (int token = 0; token < input.tokens; token += kQuantTileTokens) {
      const QuantBlock* x = input.blocks + token * blocks + first * kQuantTileTokens;
      prefetch_wanted(input, token, kQuantTileTokens, first / kSuperBlocks, ceil_div(blocks, kSuperBlocks));
      for_each_pass<kQuantTileTokens>([&](auto panels, int panel) LLMSRV_LAMBDA {
        unpacked_block_tile<Block, decltype(panels)::value>(run + panel, count, x, ahead,
                                                            out + token * kStripRows + panel * kLanes);
      });
    }
  }
}

}  // namespace
}  // namespace llmsrv
