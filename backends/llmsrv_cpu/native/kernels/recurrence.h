// The gated delta rule, and the convolution before it. Each lane owns one column of the state.
#pragma once

#include "rowwise.h"

namespace llmsrv {
namespace {

void convolve(const float* const* inputs, const float* const* weights, int taps, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Vec sum = splat(0);
    for (int tap = 0; tap < taps; ++tap) sum = fma(load_f32(inputs[tap] + i), load_f32(weights[tap] + i), sum);
    store_f32(out + i, times_sigmoid(sum, sum));
  }
}

// The sum over the state's rows of visit(row, vector) * factors[row]. Even and odd rows are summed apart, so that no
// multiply waits for the one before.
template <class Visit>
LLMSRV_INLINE void weigh_rows(const float* factors, int rows, Vec (&totals)[2], const Visit& visit) {
  Vec sums[2][2] = {};
  for (int row = 0; row < rows; row += 2) {
    repeat_grid<2, 2>([&](int odd, int v) LLMSRV_LAMBDA {
      sums[odd][v] = fma(visit(row + odd, v), splat(factors[row + odd]), sums[odd][v]);
    });
  }
  repeat<2>([&](int v) LLMSRV_LAMBDA { totals[v] = sums[0][v] + sums[1][v]; });
}

void delta_rule(const DeltaToken& token, int key_size, float* state) {
  static_assert(kStateColumns == 2 * kLanes);
  const auto at = [state](int row, int v) LLMSRV_LAMBDA { return state + row * kStateColumns + v * kLanes; };
  const Vec decay = splat(token.decay);
  const float* key = token.key;
  Vec change[2];
  Vec result[2];
  weigh_rows(key, key_size, change, [&](int row, int v) LLMSRV_LAMBDA { return load_f32(at(row, v)); });
  repeat<2>([&](int v) LLMSRV_LAMBDA {
    change[v] = (load_f32(token.value + v * kLanes) - change[v] * decay) * splat(token.share);
  });
  weigh_rows(token.query, key_size, result, [&](int row, int v) LLMSRV_LAMBDA {
    const Vec updated = fma(splat(key[row]), change[v], load_f32(at(row, v)) * decay);
    store_f32(at(row, v), updated);
    return updated;
  });
  repeat<2>([&](int v) LLMSRV_LAMBDA { store_f32(token.out + v * kLanes, result[v]); });
}

}  // namespace
}  // namespace llmsrv
