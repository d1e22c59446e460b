// A causal convolution of each channel. A task is a tile of one span's tokens and a block of channels. Only the first
// tile reads the span's state, so that tile also writes it.
#pragma once

#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

struct ConvolutionWeights {
  int taps;
  const float* factors;  // [taps][channels], oldest first
  const float* bias;     // or nullptr
};

class ConvolutionStage final : public Stage {
 public:
  ConvolutionStage(const Buffer& x, const Buffer& out, const StatePool& pool, int layer, ConvolutionWeights weights);
  void run(const StepContext& step) override;

 private:
  struct Tile {
    const Span* span;
    int span_row;  // the row of the span's first token
    int first, stop;
  };

  void run_tile(const Tile& tile, int channel, int count) const;

  const Buffer &x_, &out_;
  const StatePool& pool_;
  int layer_;
  ConvolutionWeights weights_;
};

}  // namespace llmsrv
