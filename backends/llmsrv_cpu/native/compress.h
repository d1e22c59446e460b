// Pools blocks of tokens into entries. A running softmax takes them one by one, so no bit depends on the chunks.
#pragma once

#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

struct Pooling {
  const float* position_bias;  // [ratio][halves][size]
  int ratio, halves;
};

class CompressStage final : public Stage {
 public:
  CompressStage(const Buffer& x, const Buffer& gates, const Buffer& out, const StatePool& pool, int layer, Pooling how);
  void run(const StepContext& step) override;

 private:
  // Some columns of one sequence's state. They have nothing to do with the others.
  struct Columns {
    float* state;
    int first, count;
  };

  void run_span(const Kernels& kernels, const Span& span, int row, int first_column) const;
  void take_token(const Kernels& kernels, const Columns& own, int row, int position) const;
  [[nodiscard]] RunningSoftmax running(const Columns& own, int half) const;

  const Buffer &x_, &gates_, &out_;
  const StatePool& pool_;
  int layer_;
  Pooling how_;
};

}  // namespace llmsrv
