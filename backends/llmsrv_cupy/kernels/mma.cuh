// Tensor-core products of 16 rows by 8 columns, the same on every generation.
//
// With g = lane / 4, a lane brings its quarter of rows g (`upper`) and g + 8 (`lower`) and of column g. It gets back
// columns 2 * (lane % 4) and the next: c[0] and c[1] of row g, then c[2] and c[3] of row g + 8.
#pragma once

#include "common.cuh"

#if TENSOR_CORES

INLINE void mma_16_bytes(int (&c)[4], u32 upper, u32 lower, u32 column) {
#if TENSOR_CORES >= 80
  ptx::m16n8k16(c, upper, lower, column);
#else
  ptx::m8n8k16(c[0], c[1], upper, column);
  ptx::m8n8k16(c[2], c[3], lower, column);
#endif
}

INLINE void mma_32_bytes(int (&c)[4], const u32* upper, const u32* lower, const u32* column) {
#if TENSOR_CORES >= 80
  ptx::m16n8k32(c, upper[0], lower[0], upper[1], lower[1], column[0], column[1]);
#else
  mma_16_bytes(c, upper[0], lower[0], column[0]);
  mma_16_bytes(c, upper[1], lower[1], column[1]);
#endif
}

INLINE void mma_16_halves(float (&c)[4], const u32* upper, const u32* lower, const u32* column) {
#if TENSOR_CORES >= 80
  ptx::m16n8k16(c, upper[0], lower[0], upper[1], lower[1], column[0], column[1]);
#else
  ptx::m16n8k8(c, upper[0], lower[0], column[0]);
  ptx::m16n8k8(c, upper[1], lower[1], column[1]);
#endif
}

INLINE void mma_32_halves(float (&c)[4], const u32* upper, const u32* lower, const u32* column) {
  mma_16_halves(c, upper, lower, column);
  mma_16_halves(c, upper + 2, lower + 2, column + 2);
}

#endif
