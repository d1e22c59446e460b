// Matmuls of a few tokens, straight from packed blocks. A thread owns one row of one group at a time.
#include "products.cuh"

constexpr int kMostSlices = kThreads / kStripRows;

// Grid: [strip]. The block is 16 rows by any even number of slices, which take the groups in turn.
template <int T>
INLINE void multiply_strip(const Matmul& job) {
  __shared__ float partial[kMostSlices][T][kStripRows];
  const int slices = blockDim.x / kStripRows, slice = threadIdx.x / kStripRows;
  const Patch<1, T, T> patch = {int(blockIdx.x), int(threadIdx.x % kStripRows), 0, 0};
  const int own_token = threadIdx.x / 8, own_row = threadIdx.x % 8;
  float upper = 0.0F, lower = 0.0F;
  for (int first = 0; first < job.groups(); first += slices) {
    const int count = smaller(slices, job.groups() - first);
    float sums[1][T] = {};
    prefetch_group<1, kStripRows>(job, patch.strip, first + slice);
    if (slice < count) sum_group(job, patch, first + slice, sums);
    if (first) __syncthreads();
#pragma unroll
    for (int j = 0; j < T; ++j) partial[slice][j][patch.row] = sums[0][j];
    __syncthreads();
    for (int i = 0; own_token < T && i < count; ++i) {
      upper += partial[i][own_token][own_row];
      lower += partial[i][own_token][own_row + 8];
    }
  }
  if (own_token < T) job.finish(own_token, patch.strip, own_row, upper, lower);
}

KERNEL(kThreads, 3) matvec_1(MATMUL_PARAMETERS) { multiply_strip<1>(MATMUL_ARGUMENTS); }
KERNEL(kThreads, 2) matvec_4(MATMUL_PARAMETERS) { multiply_strip<4>(MATMUL_ARGUMENTS); }
