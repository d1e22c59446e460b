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

// out = (gate ? silu(gate(x)) : 1) * linear(x) + (residual ? residual : 0)
struct Projection {
  Affine linear;
  std::optional<Affine> gate;
  const Buffer* residual;
  const Buffer* out;
  bool keep_floats;  // false if only quantized matmuls read `out`
};

class ProjectStage final : public Stage {
 public:
  ProjectStage(const Buffer& input, std::vector<Projection> projections, const ThreadPool& threads);
  void run(const StepContext& step) override;
  [[nodiscard]] const Bytes* first_reads() const override { return first_reads_.data(); }

 private:
  // Which projection a strip of the stage belongs to, and which of its strips it is.
  [[nodiscard]] std::pair<const Projection*, int> locate(int strip) const;
  void run_rows(const StepContext& step, int rows, int lead) const;
  void run_strip(const Kernels& kernels, const Projection& projection, int strip, int first,
                 const MatmulInput& input) const;

  const Buffer& input_;
  std::vector<Projection> projections_;
  int strips_ = 0;
  std::vector<Bytes> first_reads_;
  LeadTuner tuner_;
};

}  // namespace llmsrv
