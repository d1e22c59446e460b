// Lays heads out as matmul_experts takes tokens, so that each head goes through its own matrix, and joins the results.
// The tiles are [tile of tokens][head].
#include "staged.cuh"

INLINE int place_of(int token, int head, int heads) {
  return (token / kTileTokens * heads + head) * kTileTokens + token % kTileTokens;
}

// Grid: [token, up to a whole tile][heads * padded columns / kThreads].
KERNEL(kThreads, 4)
split_heads(const float* __restrict__ x, int stride, int tokens, int heads, int kept, int columns, int form,
            u8* __restrict__ staged) {
  const int blocks = ceil_div(columns, kBlock), token = blockIdx.x, index = blockIdx.y * kThreads + threadIdx.x;
  const int head = index / (blocks * kBlock), column = index % (blocks * kBlock);
  if (head >= heads) return;
  const bool present = token < tokens && column < columns;
  const float value = present ? x[i64(token) * stride + head * (kept + columns) + kept + column] : 0.0F;
  stage(value, form, staged, blocks, place_of(token, head, heads), column / kBlock);
}

// Grid: [token][columns of the result / kThreads].
KERNEL(kThreads, 4)
join_heads(const float* __restrict__ x, int stride, int heads, int kept, int columns,
           const float* __restrict__ products, int outputs, float* __restrict__ out) {
  const int size = kept + outputs, token = blockIdx.x, index = blockIdx.y * kThreads + threadIdx.x;
  const int head = index / size, column = index % size;
  if (head >= heads) return;
  out[i64(token) * heads * size + index] = column < kept
                                               ? x[i64(token) * stride + head * (kept + columns) + column]
                                               : products[i64(place_of(token, head, heads)) * outputs + column - kept];
}
