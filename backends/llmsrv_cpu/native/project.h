// Matmuls that share one input, each with its bias, gating, residual and quantizing done while the sums are hot.
#pragma once

#include <optional>

#include "lead_tuner.h"
#include "stage.h"

namespace llmsrv {

struct Affine {
  const Matrix* matrix;
  const float* bias;  // or nullptr
};

// out = function(gate(x)) * linear(x), capped, + residual; all but `linear` may be missing.
struct Projection {
  Affine linear;
  std::optional<Affine> gate;
  const Buffer* residual;
  const Buffer* out;
  bool keep_floats;  // false if only quantized matmuls read `out`
  Activation function = Activation::Silu;
  float cap = 0;
  bool activated = false;  // it has no gate, and the function applies to `linear` itself
  float limit = 0;         // or else the gate is at most this, and the linear within it on both sides

  void check(const Buffer& input) const;
  // One strip of the outputs of the rows from `first` on.
  void run_strip(const Kernels& kernels, int strip, int first, const MatmulInput& input) const;
};

// How many rows go in one call. Even chunks, since a short last one would read all the weights again for little.
inline int chunk_rows(const Kernels& kernels, int rows) {
  return round_up(ceil_div(rows, ceil_div(rows, kMatmulTokens)), kernels.tile_tokens);
}

class ProjectStage final : public Stage {
 public:
  ProjectStage(const Buffer& input, std::vector<Projection> projections, const ThreadPool& threads);
  void run(const StepContext& step) override;
  [[nodiscard]] const Bytes* first_reads() const override { return first_reads_.data(); }

 private:
  // Which projection a strip of the stage belongs to, and which of its strips it is.
  [[nodiscard]] std::pair<const Projection*, int> locate(int strip) const;
  void run_rows(const StepContext& step, int rows, int lead) const;

  const Buffer& input_;
  std::vector<Projection> projections_;
  int strips_ = 0;
  std::vector<Bytes> first_reads_;
  LeadTuner tuner_;
};

}  // namespace llmsrv
