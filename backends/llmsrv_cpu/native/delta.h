// A gated delta net. A task is one span and one key head with its value heads, and takes the tokens in order, so
// chunking changes no bit.
#pragma once

#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

struct DeltaWeights {
  const float *taps, *rates, *alpha_bias;
  float epsilon;
  bool tiled;
};

class DeltaStage final : public Stage {
 public:
  DeltaStage(const Buffer& x, const Buffer& alpha, const Buffer& beta, const Buffer& out, const StatePool& pool,
             int layer, DeltaWeights weights);
  void run(const StepContext& step) override;

 private:
  // Consecutive rows of one span.
  struct Run {
    int row, tokens, key_head;
    float* state;
  };

  [[nodiscard]] int value_head(int key_head, int member) const;
  // Calls visit(offset, count) for each stretch of a state that this key head owns.
  template <class Visit>
  void for_own_state(int key_head, const Visit& visit) const;
  void convolve(const Kernels& kernels, const Run& run, int channel, int size, float* out) const;
  void scan(const Kernels& kernels, const Run& run) const;
  void run_span(const Kernels& kernels, const Span& span, int row, int key_head) const;

  const Buffer &x_, &alpha_, &beta_, &out_;
  const StatePool& pool_;
  int layer_;
  const DeltaShape& shape_;
  DeltaWeights weights_;
  int group_;                                   // value heads for each key head
  std::vector<float> key_gains_, query_gains_;  // make a root-mean-square norm give unit length, and the query's scale
};

}  // namespace llmsrv
