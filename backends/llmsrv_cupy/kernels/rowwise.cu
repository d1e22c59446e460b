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
  out[own_element(width)] = with_rope([head](int i) { return head[i]; }, index, rates, pairs, row_axes(positions));
}

// Grid: [token][heads / kWarps]. Any norm, of the whole row or of each head, by a warp.
KERNEL(kThreads, 4)
head_norm(const float* __restrict__ x, int stride, int width, const float* __restrict__ weight,
          const float* __restrict__ bias, int size, int centred, float epsilon, float* __restrict__ out) {
  const int first = (blockIdx.y * kWarps + warp_id()) * size;
  if (first >= width) return;
  x += i64(blockIdx.x) * stride + first;
  float sum = 0.0F, squares = 0.0F;
  for (int i = lane_id(); centred && i < size; i += kWarp) sum += x[i];
  const float mean = lanes_sum(sum) / size;
  for (int i = lane_id(); i < size; i += kWarp) squares = fmaf(x[i] - mean, x[i] - mean, squares);
  const float factor = 1.0F / sqrtf(lanes_sum(squares) / size + epsilon);
  for (int i = lane_id(); i < size; i += kWarp) {
    out[i64(blockIdx.x) * width + first + i] = (x[i] - mean) * factor * weight[i] + (bias ? bias[i] : 0.0F);
  }
}

enum Function { kSilu, kGelu, kGeluTanh, kSigmoid, kClampedSwiglu, kSoftplus, kRelu2, kIdentity };

// Each gate serves `gate_run` columns. `up` may be missing.
KERNEL(kThreads, 4)
activate(const float* gate, int gate_stride, int width, int gate_run, const float* up, int up_stride, int function,
         float* __restrict__ out) {
  if (own_column() >= width) return;
  float x = gate[i64(blockIdx.x) * gate_stride + own_column() / gate_run];
  float other = up ? up[own_element(up_stride)] : 1.0F;
  if (function == kSilu) {
    x = silu(x);
  } else if (function == kGelu) {
    x *= 0.5F * (1.0F + erff(x * 0.70710678F));
  } else if (function == kGeluTanh) {
    x *= sigmoid(x * fmaf(x * x, 0.0713548163F, 1.59576912F));
  } else if (function == kSigmoid) {
    x = sigmoid(x);
  } else if (function == kSoftplus) {
    x = fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x)));
  } else if (function == kRelu2) {
    x = larger(x, 0.0F) * larger(x, 0.0F);
  } else if (function == kClampedSwiglu) {
    x = smaller(x, 7.0F);
    x *= sigmoid(1.702F * x);
    other = larger(smaller(other, 7.0F), -7.0F) + 1.0F;
  }
  out[own_element(width)] = x * other;
}

KERNEL(kThreads, 4) cap_in_place(float* x, int width, float cap) {
  if (own_column() < width) x[own_element(width)] = soft_cap(x[own_element(width)], cap);
}

KERNEL(kThreads, 4) add_in_place(float* __restrict__ x, int width, const float* __restrict__ more) {
  if (own_column() < width) x[own_element(width)] += more[own_element(width)];
}

KERNEL(kThreads, 4) clamp_rows(const float* x, int stride, int width, float low, float high, float* __restrict__ out) {
  if (own_column() < width) out[own_element(width)] = smaller(larger(x[own_element(stride)], low), high);
}

KERNEL(kThreads, 4)
scale(const float* x, int stride, int width, const float* factors, int count, float* __restrict__ out) {
  if (own_column() < width) out[own_element(width)] = x[own_element(stride)] * factors[own_column() % count];
}

KERNEL(kThreads, 4) copy_columns(const float* x, int stride, int width, float* __restrict__ out, int out_stride) {
  if (own_column() < width) out[own_element(out_stride)] = x[own_element(stride)];
}

// Grid: [any].
KERNEL(kThreads, 4) copy_floats(const float* from, int count, float* to) {
  for (i64 at = blockIdx.x * kThreads + threadIdx.x; at < count; at += gridDim.x * kThreads) to[at] = from[at];
}

KERNEL(kThreads, 4)
add(const float* a, int a_stride, int width, const float* b, int b_stride, float* __restrict__ out) {
  if (own_column() < width) out[own_element(width)] = a[own_element(a_stride)] + b[own_element(b_stride)];
}
