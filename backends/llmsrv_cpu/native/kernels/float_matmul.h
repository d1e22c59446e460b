// Float weights times float activations. Each output is summed along the columns in order, whatever tile it falls in.
#pragma once

#include "tile.h"

namespace llmsrv {
namespace {

constexpr int kFloatTileTokens = kRegs > 2 ? 4 : 6;
constexpr int kWidenedColumns = 128;     // of a strip, which as floats fill half of a first-level cache
constexpr int kLeastWidenedTokens = 24;  // fewer do not pay for the extra pass

// Column `index` of a group.
template <WeightType Type>
LLMSRV_INLINE Vec load_column(const uint8_t* group, int index) {
  if constexpr (Type == WeightType::F16) return load_f16(group);
  const Vec whole = load_f32(group);
  if constexpr (Type == WeightType::F32) return whole;
  return LLMSRV_EACH((RegF)(index ? (RegU)whole.reg[r] & 0xFFFF0000U : (RegU)whole.reg[r] << 16));
}

// Carries the sums in `out` on over more columns. Meanwhile it prefetches, if it Streams.
template <WeightType Type, bool Streams, int Panels, int Tokens>
__attribute__((noinline)) void float_tile(const uint8_t* group, int columns, const float* x, size_t stride,
                                          Prefetcher ahead, float* out) {
  static constexpr Form kForm = form_of(Type);
  Vec sums[Panels][Tokens];
  load_sums(sums, out);
  const auto add_column = [&](int index)
                              LLMSRV_LAMBDA {
    Vec weights[Panels];
    repeat<Panels>([&](int p) LLMSRV_LAMBDA { weights[p] = load_column<Type>(group + p * kForm.group_bytes(), index); });
    repeat_grid<Tokens, Panels>(
        [&](int t, int p) LLMSRV_LAMBDA { sums[p][t] = fma(weights[p], splat(x[t * stride + index]), sums[p][t]); });
  };
  for (; columns >= kForm.float_columns; columns -= kForm.float_columns) {
    if constexpr (Streams) ahead.advance<Panels * kForm.group_bytes()>();
    repeat<kForm.float_columns>(add_column);
    group += 2 * kForm.group_bytes();
    x += kForm.float_columns;
  }
  if (kForm.float_columns > 1 && columns > 0) add_column(0);
  store_sums(sums, out);
}

// Widening 16-bit weights takes the units that multiply, so many tokens share one widened copy of each run of columns.
template <WeightType Type>
void widened_matmul(const uint8_t* strip, int columns, const MatmulInput& input, float* out) {
  static constexpr Form kForm = form_of(Type);
  alignas(kVectorBytes) uint8_t widened[form_of(WeightType::F32).strip_bytes(kWidenedColumns)];
  const int pace = line_pace(kForm.strip_bytes(kWidenedColumns), ceil_div(input.tokens, kFloatTileTokens));
  for (int first = 0; first < columns; first += kWidenedColumns) {
    const int count = lesser(kWidenedColumns, columns - first);
    for (int column = 0; column < count; column += kForm.float_columns, strip += 2 * kForm.group_bytes()) {
      repeat_grid<kForm.float_columns, 2>([&](int index, int p) LLMSRV_LAMBDA {
        store_f32(widened + (2 * (column + index) + p) * kVectorBytes,
                  load_column<Type>(strip + p * kForm.group_bytes(), index));
      });
    }
    Prefetcher ahead{strip, pace};  // the next run, or the start of the next strip
    for (int token = 0; token < input.tokens; token += kFloatTileTokens) {
      ahead.advance_far();
      const float* x = input.floats + static_cast<size_t>(token) * input.stride + first;
      with_count<kFloatTileTokens>(lesser(kFloatTileTokens, input.tokens - token), [&](auto tokens) LLMSRV_LAMBDA {
        constexpr int kTokens = decltype(tokens)::value;
        for_each_pass<kTokens>([&](auto panels, int panel) LLMSRV_LAMBDA {
          float_tile<WeightType::F32, false, decltype(panels)::value, kTokens>(
              widened + panel * kVectorBytes, count, x, input.stride, {}, out + token * kStripRows + panel * kLanes);
        });
      });
    }
  }
}

template <WeightType Type>
void streamed_matmul(const uint8_t* strip, int columns, const MatmulInput& input, const uint8_t* next, float* out) {
  static constexpr Form kForm = form_of(Type);
  const int tiles = ceil_div(input.tokens, kFloatTileTokens);
  // One pass over the strip reads just ahead of itself. Several share the reading of the next strip.
  Prefetcher ahead{tiles == 1 && panels_for(input.tokens) == 2 ? strip : next, 0, input.leads};
  for (int token = 0; token < input.tokens; token += kFloatTileTokens) {
    const float* x = input.floats + static_cast<size_t>(token) * input.stride;
    with_count<kFloatTileTokens>(lesser(kFloatTileTokens, input.tokens - token), [&](auto tokens) LLMSRV_LAMBDA {
      constexpr int kTokens = decltype(tokens)::value;
      for_each_pass<kTokens>([&](auto panels, int panel) LLMSRV_LAMBDA {
        ahead.pace = panels * kForm.group_bytes() / tiles;
        float_tile<Type, true, decltype(panels)::value, kTokens>(strip + panel * kForm.group_bytes(), columns, x,
                                                                 input.stride, ahead,
                                                                 out + token * kStripRows + panel * kLanes);
        ahead.at += ahead.pace * (columns / kForm.float_columns);
      });
    });
  }
}

void float_matmul(const Matrix& matrix, int strip, const MatmulInput& input, const uint8_t* next, float* out) {
  std::memset(out, 0, sizeof(float) * input.tokens * kStripRows);
  with_weight_type<WeightType::F32, WeightType::BF16>(matrix.type, [&](auto type) {
    constexpr WeightType kType = decltype(type)::value;
    if constexpr (kType != WeightType::F32) {
      if (input.tokens >= kLeastWidenedTokens)
        return widened_matmul<kType>(matrix.strip(strip), matrix.columns, input, out);
    }
    streamed_matmul<kType>(matrix.strip(strip), matrix.columns, input, next, out);
  });
}

}  // namespace
}  // namespace llmsrv
