// Mamba-2's scan, for STATE_SIZE floats in each column of the state.
#include "visit.cuh"

// The lanes that share a column. They take its floats in turn, so that their reads lie side by side.
constexpr int kSharing = kThreads / kWarp, kOwn = STATE_SIZE / kSharing;

// Grid: [token][heads * head size / kWarp]. `states` points at this layer's part of the first state.
KERNEL(kThreads, 1)
mamba_scan(const float* __restrict__ x, int stride, const float* __restrict__ steps, int steps_stride, int heads,
           int head_size, int groups, const float* __restrict__ rates, const float* __restrict__ step_bias,
           const float* __restrict__ skip, const int* __restrict__ cache_indices, const Visit* __restrict__ visits,
           float* states, int state_floats, float* __restrict__ out) {
  const Visit first = visits[blockIdx.x];
  if (!first.tokens) return;
  const int column = blockIdx.y * kWarp + threadIdx.x / kSharing, start = threadIdx.x % kSharing;
  const int head = column / head_size, width = heads * head_size, group = head / (heads / groups);
  float memory[kOwn];
  states += column * STATE_SIZE + start;
  const auto keep = [&](int state) {
    float* to = states + i64(state) * state_floats;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) to[i * kSharing] = memory[i];
  };
  const float* from = states + i64(first.state) * state_floats;
  const bool goes_on = cache_indices[blockIdx.x] > 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) memory[i] = goes_on ? from[i * kSharing] : 0.0F;

  for (i64 row = blockIdx.x; row < blockIdx.x + first.tokens; ++row) {
    const float *own = x + row * stride, *b = own + width + group * STATE_SIZE + start, *c = b + groups * STATE_SIZE;
    const float raw = steps[row * steps_stride + head] + step_bias[head];
    const float step = fmaxf(raw, 0.0F) + log1pf(expf(-fabsf(raw)));
    const float decay = expf(rates[head] * step), input = own[column] * step;
    float result = 0.0F;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      memory[i] = fmaf(b[i * kSharing], input, memory[i] * decay);
      result = fmaf(memory[i], c[i * kSharing], result);
    }
    result = lanes_sum<kSharing>(result);
    if (!start) out[row * width + column] = fmaf(skip[head], own[column], result);
    if (visits[row].save >= 0) keep(visits[row].save);
  }
  keep(first.state);
}
