// The gated delta rule, for keys of KEY_SIZE dimensions.
#include "visit.cuh"

INLINE float inverse_length(const float* head, float epsilon) {
  float squares = 0.0F;
  for (int i = lane_id(); i < KEY_SIZE; i += kWarp) squares = fmaf(head[i], head[i], squares);
  return 1.0F / sqrtf(lanes_sum(squares) + epsilon);
}

// The lanes that share a column of the state. A whole one would not fit in a lane's registers.
constexpr int kSharing = 4, kOwn = KEY_SIZE / kSharing;

// Grid: [token][value heads * value size / kWarp]. `memories` points past the convolution's inputs.
KERNEL(kSharing* kWarp, 1)
delta_rule(const float* __restrict__ mixed, int key_heads, int value_heads, int value_size, int tiled,
           const float* __restrict__ alpha, int alpha_stride, const float* __restrict__ beta, int beta_stride,
           const float* __restrict__ rates, const float* __restrict__ alpha_bias, float epsilon,
           const int* __restrict__ cache_indices, const Visit* __restrict__ visits, float* memories, int state_floats,
           float* __restrict__ out) {
  const Visit first = visits[blockIdx.x];
  if (!first.tokens) return;
  const int column = blockIdx.y * kWarp + threadIdx.x / kSharing, start = threadIdx.x % kSharing * kOwn;
  const int head = column / value_size, width = value_heads * value_size;
  const int key_head = tiled ? head % key_heads : head / (value_heads / key_heads), keys = key_heads * KEY_SIZE;
  float memory[kOwn];
  memories += (head * KEY_SIZE + start) * value_size + column % value_size;
  const auto keep = [&](int state) {
    float* to = memories + i64(state) * state_floats;
#pragma unroll
    for (int i = 0; i < kOwn; ++i, to += value_size) *to = memory[i];
  };
  const float* from = memories + i64(first.state) * state_floats;
  const bool goes_on = cache_indices[blockIdx.x] > 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i, from += value_size) memory[i] = goes_on ? *from : 0.0F;

  for (i64 row = blockIdx.x; row < blockIdx.x + first.tokens; ++row) {
    const float *own = mixed + row * (2 * keys + width), *query = own + key_head * KEY_SIZE, *key = query + keys;
    const float query_scale = inverse_length(query, epsilon) / sqrtf(KEY_SIZE),
                key_scale = inverse_length(key, epsilon);
    const float gate = alpha[row * alpha_stride + head] + alpha_bias[head];
    const float decay = expf(rates[head] * (fmaxf(gate, 0.0F) + log1pf(expf(-fabsf(gate)))));
    float recalled = 0.0F, result = 0.0F;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) recalled = fmaf(memory[i], key[start + i], recalled);
    const float surprise = own[2 * keys + column] - lanes_sum<kSharing>(recalled) * decay * key_scale;
    const float change = surprise * sigmoid(beta[row * beta_stride + head]) * key_scale;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      memory[i] = fmaf(key[start + i], change, memory[i] * decay);
      result = fmaf(memory[i], query[start + i], result);
    }
    result = lanes_sum<kSharing>(result);
    if (!start) out[row * width + column] = result * query_scale;
    if (visits[row].save >= 0) keep(visits[row].save);
  }
  keep(first.state);
}
