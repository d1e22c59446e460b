// A causal convolution of each channel over TAPS tokens, and then SiLU if `activated` says so.
#include "visit.cuh"

// Grid: [token][channels / kThreads]. `states` points at this layer's part of the first state.
KERNEL(kThreads, 4)
convolve(const float* __restrict__ x, int stride, int channels, const float* __restrict__ taps,
         const float* __restrict__ bias, int activated, const int* __restrict__ cache_indices,
         const Visit* __restrict__ visits, float* states, int state_floats, float* __restrict__ out) {
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  const Visit first = visits[blockIdx.x];
  if (!first.tokens || channel >= channels) return;
  float inputs[TAPS], weights[TAPS];
  const auto recent = [&](int state, int index) {
    return states + i64(state) * state_floats + index * channels + channel;
  };
  const auto keep = [&](int state) {
#pragma unroll
    for (int tap = 1; tap < TAPS; ++tap) *recent(state, tap - 1) = inputs[tap];
  };
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    weights[tap] = taps[tap * channels + channel];
    inputs[tap] = tap && cache_indices[blockIdx.x] ? *recent(first.state, tap - 1) : 0.0F;
  }
  for (i64 row = blockIdx.x; row < blockIdx.x + first.tokens; ++row) {
    float sum = bias ? bias[channel] : 0.0F;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      inputs[tap] = tap + 1 < TAPS ? inputs[(tap + 1) % TAPS] : x[row * stride + channel];
      sum = fmaf(inputs[tap], weights[tap], sum);
    }
    out[row * channels + channel] = activated ? silu(sum) : sum;
    if (visits[row].save >= 0) keep(visits[row].save);
  }
  keep(first.state);
}
