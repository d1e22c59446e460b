// What the matmuls share. A tile is one or two panels of weights against a few tokens, with its sums in registers.
#pragma once

#include "../kernels.h"
#include "panel_block.h"
#include "prefetch.h"

namespace llmsrv {
namespace {

// The most tokens of a tile that unpacks weights as it goes. The portable tiles are slow to compile, so they have one.
constexpr int kMostPackedTokens = kQuantTileTokens > 2 ? kQuantTileTokens : 1;

// Both panels of a strip share each activation if their sums fit the registers.
constexpr int panels_for(int tokens) { return kRegs == 1 || tokens * kRegs <= 4 ? 2 : 1; }

template <int Panels, int Tokens>
LLMSRV_INLINE void load_sums(Vec (&sums)[Panels][Tokens], const float* out) {
  repeat_grid<Panels, Tokens>([&](int p, int t)
                                  LLMSRV_LAMBDA { sums[p][t] = load_f32(out + t * kStripRows + p * kLanes); });
}

template <int Panels, int Tokens>
LLMSRV_INLINE void store_sums(const Vec (&sums)[Panels][Tokens], float* out) {
  repeat_grid<Panels, Tokens>([&](int p, int t)
                                  LLMSRV_LAMBDA { store_f32(out + t * kStripRows + p * kLanes, sums[p][t]); });
}

// Calls body(panels, lane) for each pass that so many tokens make over a strip. The number of panels is a constant.
template <int Tokens, class Body>
LLMSRV_INLINE void for_each_pass(const Body& body) {
  constexpr int kPanels = panels_for(Tokens);
#pragma GCC unroll 1
  for (int panel = 0; panel < 2; panel += kPanels) body(std::integral_constant<int, kPanels>{}, panel);
}

// A block's codes, a byte each, as the dot products take them. Unpacking them takes the units that multiply, so many
// tokens share one unpacked copy of each run of columns.
struct UnpackedCodes {
  RegU steps[kSteps][kRegs];

  template <class Block>
  LLMSRV_INLINE void fill_codes(const Block& block) {
    unroll<kSteps / 2>([&](auto pair) LLMSRV_LAMBDA {
      constexpr int kStep = 2 * decltype(pair)::value;
      repeat<kRegs>([&](int r) LLMSRV_LAMBDA {
        // NOLINTBEGIN(misc-const-correctness): matrix instructions want them interleaved
        RegU first = block.template operand<kStep>(r);
        RegU second = block.template operand<kStep + 1>(r);
        // NOLINTEND(misc-const-correctness)
#ifdef LLMSRV_MATRIX_DOTS
        interleave_steps(first, second);
#endif
        steps[kStep][r] = first;
        steps[kStep + 1][r] = second;
      });
    });
  }

  template <int Step>
  [[nodiscard]] LLMSRV_INLINE RegU operand(int reg) const {
    return steps[Step][reg];
  }
};

// Adds steps First to First + Count of a block to the dots. codes(t) gives a token's activations for the block.
// Meanwhile it prefetches those steps' share of AheadBytes at `ahead`.
template <int First, int Count, int AheadBytes, class Block, class AnyDot, int Columns, int Tokens, class Codes>
LLMSRV_INLINE void add_steps(const Block* weights, const Codes& codes, Ahead ahead, AnyDot (&dots)[Columns][Tokens]) {
#ifdef LLMSRV_MATRIX_DOTS
  if constexpr (std::is_base_of_v<UnpackedCodes, Block>) {
    const auto operand = [&](int step, int column) LLMSRV_LAMBDA {
      return weights[column / kRegs].steps[step][column % kRegs];
    };
    return add_matrix_steps<First, Count>(operand, codes, dots);
  }
#endif
  unroll<Count>([&](auto step) LLMSRV_LAMBDA {
    constexpr int kStep = First + decltype(step)::value;
    ahead.prefetch_share<AheadBytes, kStep>();
    RegU operands[Columns];
    repeat<Columns>([&](int column) LLMSRV_LAMBDA {
      operands[column] = weights[column / kRegs].template operand<kStep>(column % kRegs);
    });
    repeat_grid<Tokens, Columns>(
        [&](int t, int column) LLMSRV_LAMBDA { dots[column][t].template add<kStep>(operands[column], codes(t)); });
  });
}

}  // namespace
}  // namespace llmsrv
