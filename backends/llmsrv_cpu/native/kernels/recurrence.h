// The gated delta rule with the convolution before it, and Mamba-2's scan.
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

// Each lane owns one column of the state.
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

// Two columns go together, so that they share the loads of B and C, and no multiply waits for the one before.
void mamba_step(const MambaToken& token, int columns, int state_size, float* state) {
  constexpr int kFloatsAhead = 1024;  // a decode step finds the state in no cache
  const Vec decay = splat(token.decay);
  const float* b_row = token.b;
  const float* c_row = token.c;
  for (int column = 0; column < columns; column += 2, state += 2 * state_size) {
    Vec inputs[2];
    Vec sums[2] = {};
    repeat<2>([&](int odd) LLMSRV_LAMBDA { inputs[odd] = splat(token.x[column + odd] * token.step); });
    for (int i = 0; i < state_size; i += kLanes) {
      const Vec b = load_f32(b_row + i);
      const Vec c = load_f32(c_row + i);
      repeat<2>([&](int odd) LLMSRV_LAMBDA {
        float* at = state + odd * state_size + i;
        __builtin_prefetch(at + kFloatsAhead);
        const Vec updated = fma(b, inputs[odd], load_f32(at) * decay);
        store_f32(at, updated);
        sums[odd] = fma(updated, c, sums[odd]);
      });
    }
    repeat<2>(
        [&](int odd)
            LLMSRV_LAMBDA { token.out[column + odd] = sum_lanes(sums[odd]) + token.skip * token.x[column + odd]; });
  }
}

}  // namespace
}  // namespace llmsrv
