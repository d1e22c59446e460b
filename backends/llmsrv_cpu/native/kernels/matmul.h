// Packed weights times activations. Each output is summed along the columns in order, whatever tile it falls in.
#pragma once

#include "../kernels.h"
#include "panel_block.h"

namespace llmsrv {
namespace {

constexpr int kFloatTileTokens = 6;
constexpr int kWidenedColumns = 128;     // of a strip, which as floats fill half of a first-level cache
constexpr int kLeastWidenedTokens = 24;  // fewer do not pay for the extra pass

// Both panels of a strip share each activation if their sums fit the registers.
constexpr int panels_for(int tokens) { return kRegs == 1 || tokens * kRegs <= 4 ? 2 : 1; }

template <int Count>
LLMSRV_INLINE void prefetch(const uint8_t* at) {
  repeat<ceil_div(Count, kVectorBytes)>([&](int line)
                                            LLMSRV_LAMBDA { __builtin_prefetch(at + line * kVectorBytes, 0, 2); });
}

// A step's share of them. The empty statement keeps the compiler from gathering the shares into a burst, which is
// slower.
template <int Count, int Step>
LLMSRV_INLINE void prefetch_share(const uint8_t* at) {
  constexpr int kLines = ceil_div(Count, kVectorBytes);
  constexpr int kFirst = ceil_div(Step * kLines, kSteps);
  prefetch<(ceil_div((Step + 1) * kLines, kSteps) - kFirst) * kVectorBytes>(at + kFirst * kVectorBytes);
  asm volatile("" ::: "memory");
}

// Reads weights into the cache at an even pace while other weights are being multiplied.
struct Prefetcher {
  const uint8_t* at;
  int pace;

  template <int MostBytes>
  LLMSRV_INLINE void advance() {
    prefetch<MostBytes>(at);
    at += pace;
  }
};

template <int Panels, int Tokens>
LLMSRV_INLINE void store_sums(const Vec (&sums)[Panels][Tokens], float* out) {
  repeat_grid<Panels, Tokens>([&](int p, int t)
                                  LLMSRV_LAMBDA { store_f32(out + t * kStripRows + p * kLanes, sums[p][t]); });
}

// Adds the part of one block that has one scale. The products are summed in integers, which is exact.
template <WeightType Type, int Part, int AheadBytes, int Panels, int Tokens>
LLMSRV_INLINE void add_part(const PanelBlock<Type> (&weights)[Panels], const QuantBlock* x, const uint8_t* ahead,
                            Vec (&sums)[Panels][Tokens]) {
  using Block = PanelBlock<Type>;
  constexpr Form kForm = Block::kForm;
  constexpr unsigned kZero = kForm.dot_bits() == 8 ? kSignedBias : kForm.zero;

  Dot<kForm.dot_bits()> dots[Panels * kRegs][Tokens];
  repeat_grid<Tokens, Panels * kRegs>([&](int t, int column) LLMSRV_LAMBDA {
    dots[column][t].start((RegI)((RegU)(RegI{} + x[t].negated_sum[Block::kParts == 2 ? Part : 2]) * kZero));
  });
  unroll<Block::kPartSteps>([&](auto step) LLMSRV_LAMBDA {
    constexpr int kStep = Part * Block::kPartSteps + decltype(step)::value;
    prefetch_share<AheadBytes, kStep>(ahead);
    RegU codes[Panels * kRegs];
    repeat_grid<Panels, kRegs>(
        [&](int p, int r) LLMSRV_LAMBDA { codes[p * kRegs + r] = weights[p].template codes<kStep>(r); });
    repeat_grid<Tokens, Panels * kRegs>(
        [&](int t, int column) LLMSRV_LAMBDA { dots[column][t].template add<kStep>(codes[column], x[t].codes); });
  });
  repeat<Panels>([&](int p) LLMSRV_LAMBDA {
    const Vec scale = weights[p].scale(Part);
    const Vec excess = Block::kHasExcess ? weights[p].excess(Part) : scale;
    repeat<Tokens>([&](int t) LLMSRV_LAMBDA {
      // NOLINTNEXTLINE(misc-const-correctness): only some types change it
      Vec dot = LLMSRV_EACH(reg_to_float(dots[p * kRegs + r][t].finish())) * scale;
      if constexpr (Block::kHasExcess)
        dot = fma(excess, LLMSRV_EACH(reg_to_float(RegI{} + x[t].negated_sum[Part])), dot);
      sums[p][t] = fma(dot, splat(x[t].scale), sums[p][t]);
    });
  });
}

// Meanwhile it prefetches AheadBytes at `ahead`.
template <WeightType Type, int AheadBytes, int Panels, int Tokens>
LLMSRV_INLINE void add_block(const PanelBlock<Type> (&weights)[Panels], const QuantBlock* x, const uint8_t* ahead,
                             Vec (&sums)[Panels][Tokens]) {
  using Block = PanelBlock<Type>;
  unroll<Block::kParts>(
      [&](auto part) LLMSRV_LAMBDA { add_part<Type, decltype(part)::value, AheadBytes>(weights, x, ahead, sums); });
  if constexpr (Block::kForm.has_minimum()) {
    repeat<Panels>([&](int p) LLMSRV_LAMBDA {
      const Vec minimum = weights[p].minimum();
      repeat<Tokens>([&](int t) LLMSRV_LAMBDA { sums[p][t] = fma(minimum, splat(x[t].total), sums[p][t]); });
    });
  }
}

// One token waits only for memory, which is fastest when it is read in strict order: so the panels take turns.
template <WeightType Type>
__attribute__((noinline)) void quantized_stream(const uint8_t* group, int blocks, const QuantBlock* x, int lead,
                                                float* out) {
  constexpr Form kForm = form_of(Type);
  Vec sums[2][1][1] = {};
  for (int first = 0; first < blocks; first += kForm.group_blocks()) {
    const int count = kForm.has_whole_groups() ? kForm.group_blocks() : lesser(kForm.group_blocks(), blocks - first);
    repeat<2>([&](int p) LLMSRV_LAMBDA {
      prefetch<kForm.header_bytes()>(group + lead);
#pragma GCC unroll 1
      for (int index = 0; index < count; ++index) {
        const uint8_t* ahead = group + lead + kForm.header_bytes() + index * kForm.block_bytes();
        const PanelBlock<Type> weights[1] = {{group, static_cast<unsigned>(index)}};
        add_block<Type, kForm.block_bytes()>(weights, x + (first + index) * kQuantTileTokens, ahead, sums[p]);
      }
      group += kForm.group_bytes();
    });
  }
  store_sums(sums[0], out);
  store_sums(sums[1], out + kLanes);
}

template <WeightType Type, int Panels, int Tokens>
__attribute__((noinline)) void quantized_tile(const uint8_t* panel, int blocks, const QuantBlock* x, Prefetcher ahead,
                                              float* out) {
  using Block = PanelBlock<Type>;
  Vec sums[Panels][Tokens] = {};
  for (int block = 0; block < blocks; ++block, x += kQuantTileTokens) {
    Block weights[Panels];
    repeat<Panels>([&](int p) LLMSRV_LAMBDA { weights[p] = Block::at(panel, p, block); });
    add_block<Type, Panels * Block::kForm.group_bytes() / Block::kForm.group_blocks()>(weights, x, ahead.at, sums);
    ahead.at += ahead.pace;
  }
  store_sums(sums, out);
}

template <WeightType Type>
LLMSRV_INLINE Vec load_column(const uint8_t* from) {
  if constexpr (Type == WeightType::F32) return load_f32(from);
  return Type == WeightType::F16 ? load_f16(from) : load_bf16(from);
}

template <WeightType Type, int Panels, int Tokens>
__attribute__((noinline)) void float_tile(const uint8_t* panel, int columns, const float* x, size_t stride,
                                          Prefetcher ahead, float* out) {
  constexpr int kBytes = form_of(Type).group_bytes();
  Vec sums[Panels][Tokens] = {};
  for (int column = 0; column < columns; ++column, panel += 2 * kBytes) {
    ahead.advance<Panels * kBytes>();
    Vec weights[Panels];
    repeat<Panels>([&](int p) LLMSRV_LAMBDA { weights[p] = load_column<Type>(panel + p * kBytes); });
    repeat_grid<Tokens, Panels>(
        [&](int t, int p) LLMSRV_LAMBDA { sums[p][t] = fma(weights[p], splat(x[t * stride + column]), sums[p][t]); });
  }
  store_sums(sums, out);
}

// Carries the sums in `out` on over more columns.
template <int Panels, int Tokens>
__attribute__((noinline)) void widened_tile(const float* panel, int columns, const float* x, size_t stride,
                                            float* out) {
  Vec sums[Panels][Tokens];
  repeat_grid<Panels, Tokens>([&](int p, int t)
                                  LLMSRV_LAMBDA { sums[p][t] = load_f32(out + t * kStripRows + p * kLanes); });
  for (int column = 0; column < columns; ++column, panel += kStripRows) {
    Vec weights[Panels];
    repeat<Panels>([&](int p) LLMSRV_LAMBDA { weights[p] = load_f32(panel + p * kLanes); });
    repeat_grid<Tokens, Panels>(
        [&](int t, int p) LLMSRV_LAMBDA { sums[p][t] = fma(weights[p], splat(x[t * stride + column]), sums[p][t]); });
  }
  store_sums(sums, out);
}

// Widening 16-bit weights takes the units that multiply, so many tokens share one widened copy of each run of columns.
template <WeightType Type>
void widened_matmul(const uint8_t* strip, int columns, const MatmulInput& input, float* out) {
  constexpr int kColumnBytes = 2 * form_of(Type).group_bytes();
  alignas(kVectorBytes) float widened[kWidenedColumns * kStripRows];
  const int lines = ceil_div(kWidenedColumns * kColumnBytes / kVectorBytes, ceil_div(input.tokens, kFloatTileTokens));
  std::memset(out, 0, sizeof(float) * input.tokens * kStripRows);
  for (int first = 0; first < columns; first += kWidenedColumns) {
    const int count = lesser(kWidenedColumns, columns - first);
    for (int i = 0; i < 2 * count; ++i, strip += kColumnBytes / 2)
      store_f32(widened + i * kLanes, load_column<Type>(strip));
    const uint8_t* ahead = strip;  // the next run, or the start of the next strip
    for (int token = 0; token < input.tokens; token += kFloatTileTokens) {
      for (int line = 0; line < lines; ++line, ahead += kVectorBytes) prefetch<kVectorBytes>(ahead);
      const float* x = input.floats + static_cast<size_t>(token) * input.stride + first;
      with_count<kFloatTileTokens>(lesser(kFloatTileTokens, input.tokens - token), [&](auto tokens) LLMSRV_LAMBDA {
        constexpr int kTokens = decltype(tokens)::value;
        constexpr int kPanels = panels_for(kTokens);
        for (int lane = 0; lane < kStripRows; lane += kPanels * kLanes) {
          widened_tile<kPanels, kTokens>(widened + lane, count, x, input.stride, out + token * kStripRows + lane);
        }
      });
    }
  }
}

template <WeightType Type>
void strip_matmul(const uint8_t* strip, int columns, const MatmulInput& input, const uint8_t* next, float* out) {
  constexpr Form kForm = form_of(Type);
  constexpr int kTile = kForm.quantized() ? kQuantTileTokens : kFloatTileTokens;
  constexpr int kPanelPace = kForm.group_bytes() / kForm.group_blocks();
  const int rounds = kForm.quantized() ? columns / kBlockColumns : columns;
  if constexpr (kForm.quantized()) {
    if (input.tokens == 1) return quantized_stream<Type>(strip, rounds, input.blocks, input.lead, out);
  } else if constexpr (Type != WeightType::F32) {
    if (input.tokens >= kLeastWidenedTokens) return widened_matmul<Type>(strip, columns, input, out);
  }
  const int tiles = ceil_div(input.tokens, kTile);
  // One pass over the strip reads just ahead of itself. Several share the reading of the next strip.
  const uint8_t* ahead = tiles == 1 && panels_for(input.tokens) == 2 ? strip + input.lead : next;

  for (int token = 0; token < input.tokens; token += kTile) {
    with_count<kTile>(lesser(kTile, input.tokens - token), [&](auto count) LLMSRV_LAMBDA {
      constexpr int kTokens = decltype(count)::value;
      constexpr int kPanels = panels_for(kTokens);
      for (int first = 0; first < 2; first += kPanels) {
        const uint8_t* panel = strip + first * kForm.group_bytes();
        const Prefetcher prefetcher{ahead, kPanels * kPanelPace / tiles};
        float* to = out + token * kStripRows + first * kLanes;
        if constexpr (kForm.quantized()) {
          quantized_tile<Type, kPanels, kTokens>(panel, rounds, input.blocks + token * rounds, prefetcher, to);
        } else {
          const float* x = input.floats + static_cast<size_t>(token) * input.stride;
          float_tile<Type, kPanels, kTokens>(panel, rounds, x, input.stride, prefetcher, to);
        }
        ahead += prefetcher.pace * rounds;
      }
    });
  }
}

void matmul(const Matrix& matrix, int strip, const MatmulInput& input, const uint8_t* next, float* out) {
  with_weight_type(matrix.type, [&](auto type) {
    strip_matmul<decltype(type)::value>(matrix.strip(strip), matrix.columns, input, next, out);
  });
}

LLMSRV_INLINE float lane_of(Vec x, int lane) {
  float lanes[kLanes];
  store_f32(lanes, x);
  return lanes[lane];
}

template <WeightType Type>
void unpack_row(const uint8_t* strip, int columns, int panel, int lane, float* out) {
  constexpr Form kForm = form_of(Type);
  if constexpr (kForm.quantized()) {
    using Block = PanelBlock<Type>;
    for (int block = 0; block < columns / kBlockColumns; ++block) {
      const Block weights = Block::at(strip, panel, block);
      float minimum = kForm.has_minimum() ? lane_of(weights.minimum(), lane) : 0.0F;
      unroll<kSteps>([&](auto step) LLMSRV_LAMBDA {
        const float scale = lane_of(weights.scale(step / Block::kPartSteps), lane);
        if constexpr (Block::kHasExcess) minimum = -lane_of(weights.excess(step / Block::kPartSteps), lane);
        const uint32_t four = weights.template codes<decltype(step)::value>(lane / kRegLanes)[lane % kRegLanes];
        for (int byte = 0; byte < 4; ++byte) {
          *out++ = scale * static_cast<float>(static_cast<int8_t>(four >> 8 * byte) - Block::kForm.zero) + minimum;
        }
      });
    }
  } else {
    for (int column = 0; column < columns; ++column) {
      out[column] = lane_of(load_column<Type>(strip + (size_t{2} * column + panel) * kForm.group_bytes()), lane);
    }
  }
}

void matrix_row(const Matrix& matrix, int row, float* out) {
  with_weight_type(matrix.type, [&](auto type) {
    unpack_row<decltype(type)::value>(matrix.strip(row / kStripRows), matrix.columns, row / kLanes % 2, row % kLanes,
                                      out);
  });
}

}  // namespace
}  // namespace llmsrv
