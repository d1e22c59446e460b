// LoRA: takes each row down to the ranks of the adapters that it uses, and then adds their products to a matmul's.
#include "common.cuh"

// What one adapter adds to one run of the outputs. adapters.py writes these.
struct Term {
  int adapter, first_rank, ranks, first_column, columns, first_b;
  float factor;
};

// `scales` is [rows of the micro-batch][adapters]. `selected` lists the rows, unless these are all of them.
INLINE const float* own_scales(const float* scales, int adapters, const int* selected) {
  return scales + (selected ? selected[blockIdx.x] : int(blockIdx.x)) * adapters;
}

// Grid: [token][ranks of all terms / kWarps]. `a` is [ranks][width], and `term_of` has each rank's term.
KERNEL(kThreads, 4)
reduce_rows(const float* __restrict__ x, int stride, int width, const float* __restrict__ a,
            const int* __restrict__ term_of, const Term* __restrict__ terms, int ranks,
            const float* __restrict__ scales, int adapters, const int* __restrict__ selected,
            float* __restrict__ reduced) {
  const int rank = blockIdx.y * kWarps + warp_id();
  if (rank >= ranks) return;
  const Term term = terms[term_of[rank]];
  const float scale = own_scales(scales, adapters, selected)[term.adapter];
  if (scale == 0.0F) return;
  x += i64(blockIdx.x) * stride;
  a += i64(rank) * width;
  float sum = 0.0F;
  for (int column = lane_id(); column < width; column += kWarp) sum = fmaf(x[column], a[column], sum);
  sum = lanes_sum(sum);
  if (lane_id() == 0) reduced[i64(blockIdx.x) * ranks + rank] = sum * (term.factor * scale);
}

// Grid: [token][outputs / kThreads]. A term's part of `b` is [its ranks][its columns].
KERNEL(kThreads, 4)
add_products(const float* __restrict__ reduced, int ranks, const float* __restrict__ b, const Term* __restrict__ terms,
             int count, const float* __restrict__ scales, int adapters, const int* __restrict__ selected,
             float* __restrict__ out, int outputs) {
  const int own = blockIdx.y * kThreads + threadIdx.x;
  scales = own_scales(scales, adapters, selected);
  reduced += i64(blockIdx.x) * ranks;
  for (int index = 0; index < count; ++index) {
    const Term term = terms[index];
    const int column = own - term.first_column;
    if (scales[term.adapter] == 0.0F || column < 0 || column >= term.columns) continue;
    float sum = 0.0F;
    for (int rank = 0; rank < term.ranks; ++rank) {
      sum = fmaf(reduced[term.first_rank + rank], b[term.first_b + i64(rank) * term.columns + column], sum);
    }
    out[i64(blockIdx.x) * outputs + own] += sum;
  }
}
