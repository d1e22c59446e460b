// Hyper-connections: one token's residual streams go into a block as one, and take in its result.
#pragma once

#include "kernels.h"

namespace llmsrv {

constexpr int kMostStreams = 16;

struct HyperConnection {
  const float *scales, *bias;  // for each column of the mixes
  int streams, width;          // the width of one stream, in whole vectors
  float epsilon;
  int iterations;

  void collapse(const Kernels& kernels, const float* x, const float* mixes, float* out) const;
  void expand(const Kernels& kernels, const float* x, const float* update, const float* mixes, float* out) const;
};

}  // namespace llmsrv
