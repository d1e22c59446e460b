// How kernels with a recurrent state find their spans. The block of a span's first row takes its tokens in order, so
// chunking changes no bit. A state lies in the neutral layout.
#pragma once

#include "common.cuh"

// One for each row of a micro-batch.
struct Visit {
  int tokens;  // of the span that starts here, or 0
  int state;
  int save;  // where the state is copied after this row, or -1
};
