// BF16 weights times activations that are rounded to BF16, for processors whose BF16 dot product does twice the work
// of an FMA. Each output is summed along the pairs of columns in order, whatever tile it falls in.
#pragma once

#include "tile.h"

namespace llmsrv {
namespace {

constexpr int kBf16TileTokens = kRegs > 2 ? 4 : 6;
constexpr int kBf16RunPairs = 128;  // of a strip, which fill half of a first-level cache

// Pads with zeros to a whole vector.
LLMSRV_INLINE void round_to_bf16(const float* x, int count, uint32_t* pairs) {
  const auto round_vector = [&](const float* from, int at)
                                LLMSRV_LAMBDA {
    repeat<kRegs>(
        [&](int r) LLMSRV_LAMBDA { reg_store_bf16(pairs + (at + r * kRegLanes) / 2, load<RegF>(from + r * kRegLanes)); });
  };
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) round_vector(x + at, at);
  if (at == count) return;
  float rest[kLanes] = {};
  std::memcpy(rest, x + at, (count - at) * sizeof(float));
  round_vector(rest, at);
}

// Carries the sums in `out` on over more pairs of columns.
template <int Panels, int Tokens>
__attribute__((noinline)) void bf16_tile(const uint8_t* group, int pairs, const uint32_t (*x)[kBf16RunPairs],
                                         Prefetcher ahead, float* out) {
  Vec sums[Panels][Tokens];
  load_sums(sums, out);
  for (int pair = 0; pair < pairs; ++pair, group += 2 * kVectorBytes) {
    ahead.advance<Panels * kVectorBytes>();
    repeat_grid<Tokens, Panels>([&](int t, int p) LLMSRV_LAMBDA {
      const uint8_t* weights = group + p * kVectorBytes;
      sums[p][t] =
          LLMSRV_EACH(reg_dot_bf16(sums[p][t].reg[r], load<RegU>(weights + r * sizeof(RegU)), RegU{} + x[t][pair]));
    });
  }
  store_sums(sums, out);
}

void bf16_matmul(const Matrix& matrix, int strip, const MatmulInput& input, float* out) {
  constexpr int kRunBytes = form_of(WeightType::BF16).strip_bytes(2 * kBf16RunPairs);
  const uint8_t* run = matrix.strip(strip);
  const int tiles = ceil_div(input.tokens, kBf16TileTokens);
  alignas(kVectorBytes) uint32_t rounded[kBf16TileTokens][kBf16RunPairs];
  std::memset(out, 0, sizeof(float) * input.tokens * kStripRows);
  for (int first = 0; first < matrix.columns; first += 2 * kBf16RunPairs, run += kRunBytes) {
    const int columns = lesser(2 * kBf16RunPairs, matrix.columns - first);
    const int pairs = ceil_div(columns, 2);
    // One pass over a run reads just ahead of itself. Several share the reading of the next run.
    Prefetcher ahead{tiles == 1 ? run : run + pairs * 2 * kVectorBytes, 0, input.leads};
    for (int token = 0; token < input.tokens; token += kBf16TileTokens) {
      const int tokens = lesser(kBf16TileTokens, input.tokens - token);
      for (int t = 0; t < tokens; ++t)
        round_to_bf16(input.floats + static_cast<size_t>(token + t) * input.stride + first, columns, rounded[t]);
      with_count<kBf16TileTokens>(tokens, [&](auto count) LLMSRV_LAMBDA {
        constexpr int kTokens = decltype(count)::value;
        for_each_pass<kTokens>([&](auto panels, int panel) LLMSRV_LAMBDA {
          ahead.pace = panels * kVectorBytes / tiles;
          bf16_tile<decltype(panels)::value, kTokens>(run + panel * kVectorBytes, pairs, rounded, ahead,
                                                      out + token * kStripRows + panel * kLanes);
          ahead.at += ahead.pace * pairs;
        });
      });
    }
  }
}

}  // namespace
}  // namespace llmsrv
