// Mamba-2's scan. A task is one span and one head, and takes the tokens in order, so chunking changes no bit.
#pragma once

#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

struct MambaShape {
  int heads, head_size, groups, state_size;
};

struct MambaWeights {
  const float *rates, *step_bias, *skip;  // one of each for a head
};

class MambaStage final : public Stage {
 public:
  MambaStage(const Buffer& x, const Buffer& steps, const Buffer& out, const StatePool& pool, int layer,
             MambaShape shape, MambaWeights weights);
  void run(const StepContext& step) override;

 private:
  [[nodiscard]] MambaToken token_at(int row, int head) const;
  void scan(const Kernels& kernels, int row, int count, int head, float* state) const;
  void run_span(const Kernels& kernels, const Span& span, int row, int head) const;

  const Buffer &x_, &steps_, &out_;
  const StatePool& pool_;
  int layer_;
  MambaShape shape_;
  MambaWeights weights_;
};

}  // namespace llmsrv
