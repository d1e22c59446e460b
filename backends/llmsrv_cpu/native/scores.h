// Reduces a row of logits to the few numbers that sampling needs.
#pragma once

#include "batch.h"
#include "kernels.h"

namespace llmsrv {

// `logits` is padded to a multiple of 32; the padding is overwritten.
Scores score_row(const Kernels& kernels, float* logits, int vocabulary, const LogitsRequest& request);

}  // namespace llmsrv
