// LoRA. One pass takes the rows of every adapter down to its rank, and the matmul's own tasks bring them up again.
#pragma once

#include "stage.h"

namespace llmsrv {

// What one adapter adds to a matmul: b(a(x) * factor * the row's scale).
struct LowRank {
  int adapter;
  const float* a;   // [rank][width of x]
  const Matrix* b;  // of floats, with a column for each rank
  float factor;

  // Each step sets these two.
  std::span<const int> rows{};  // that use the adapter, rising
  float* reduced = nullptr;     // [rows][rank]

  [[nodiscard]] int rank() const { return b->columns; }
  // Adds to one strip's sums, which are those of `count` rows from `first` on.
  void add_to_strip(const Kernels& kernels, int strip, int first, int count, float* sums) const;
};

// Lists each adapter's rows in `step.adapted`.
void locate_adapters(StepContext& step);

// Readies the terms of one input for `add_to_strip`.
void reduce_rows(const StepContext& step, const Buffer& x, std::span<LowRank* const> terms, Region& scratch);

}  // namespace llmsrv
