// Ops that treat each token on its own. Grid: [token][columns / kThreads]. Inputs have a stride; outputs are dense.
#include "staged.cuh"

INLINE int own_column() { return blockIdx.y * kThreads + threadIdx.x; }
INLINE i64 own_element(int stride) { return i64(blockIdx.x) * stride + own_column(); }

// Writes floats, a staged form, or both. The grid may have any height: each block sums the squares of the whole row.
KERNEL(kThreads, 4)
rms_norm(const float* __restrict__ x, int stride, int width, const float* __restrict__ weight, float epsilon,
         float* __restrict__ out, int form, u8* __restrict__ staged) {
  __shared__ float partial[kWarps];
  x += i64(blockIdx.x) * stride;
  float squares = 0.0F;
#pragma unroll 8
  for (int column = threadIdx.x; column < width; column += kThreads) squares = fmaf(x[column], x[column], squares);
  squares = lanes_sum(squares);
  if (lane_id() == 0) partial[warp_id()] = squares;
  __syncthreads();
  const float factor = 1.0F / sqrtf(lanes_sum<kWarps>(partial[lane_id() % kWarps]) / width + epsilon);
  const int blocks = ceil_div(width, kBlock);
  for (int column = own_column(); column < blocks * kBlock; column += gridDim.y * kThreads) {
    const float value = column < width ? x[column] * factor * weight[column] : 0.0F;
    if (out && column < width) out[i64(blockIdx.x) * width + column] = value;
    if (form != kNoForm) stage(value, form, staged, blocks, blockIdx.x, column / kBlock);
  }
}

KERNEL(kThreads, 4) stage_rows(const float* __restrict__ x, int stride, int width, int form, u8* __restrict__ staged) {
  const int blocks = ceil_div(width, kBlock), block = own_column() / kBlock;
  if (block < blocks)
    stage(own_column() < width ? x[own_element(stride)] : 0.0F, form, staged, blocks, blockIdx.x, block);
}

KERNEL(kThreads, 4)
select_rows(const float* __restrict__ x, int stride, int width, const int* __restrict__ rows, float* __restrict__ out) {
  if (own_column() < width) out[own_element(width)] = x[i64(rows[blockIdx.x]) * stride + own_column()];
}

KERNEL(kThreads, 4)
rope(const float* __restrict__ x, int stride, int width, int head_size, const double* __restrict__ rates, int pairs,
     const int* __restrict__ positions, float* __restrict__ out) {
  if (own_column() >= width) return;
  const int index = own_column() % head_size;
  const float* head = x + own_element(stride) - index;
  out[own_element(width)] = turned([head](int i) { return head[i]; }, index, rates, pairs, positions[blockIdx.x]);
}

KERNEL(kThreads, 4)
silu_times(const float* gate, int gate_stride, int width, const float* up, int up_stride, float* __restrict__ out) {
  if (own_column() < width) out[own_element(width)] = silu(gate[own_element(gate_stride)]) * up[own_element(up_stride)];
}

KERNEL(kThreads, 4)
add(const float* a, int a_stride, int width, const float* b, int b_stride, float* __restrict__ out) {
  if (own_column() < width) out[own_element(width)] = a[own_element(a_stride)] + b[own_element(b_stride)];
}
