// Matmuls that share one input, each with its bias, gating, residual and quantizing done while the sums are hot.
#pragma once

#include <optional>

#include "adapters.h"
#include "stage.h"

namespace llmsrv {

struct Affine {
  const Matrix* matrix;
  const float* bias;  // or nullptr
  std::vector<LowRank> adapters{};
};

// out = function(gate(x)) * linear(x), capped, + residual; all but `linear` may be missing.
struct Projection {
  Affine linear;
  std::optional<Affine> gate;
  const Buffer* residual;
  const Buffer* out;
  bool keep_floats;  // false if `out` is read only as blocks
  Activation function = Activation::Silu;
  float cap = 0;
  bool activated = false;  // it has no gate, and the function applies to `linear` itself
  float limit = 0;         // or else the gate is at most this, and the linear within it on both sides

  void check(const Buffer& input) const;
  [[nodiscard]] bool reads(InputForm form) const;
  [[nodiscard]] size_t weight_bytes() const;
  void place_strips(NodeMover& mover, int first, int end, int thread) const;
  // One strip of the outputs of the rows from `first` on.
  void run_strip(const Kernels& kernels, int strip, int first, MatmulInput input) const;
};

// How many rows go in one call. Even chunks, since a short last one would read all the weights again for little.
inline int chunk_rows(const Kernels& kernels, int rows) {
  return round_up(ceil_div(rows, ceil_div(rows, kMatmulTokens)), kernels.tile_tokens);
}

// Makes the groups of `count` rows, which row(index) names.
template <class Row>
void quantize_groups(const StepContext& step, const Buffer& input, int count, const Row& row) {
  constexpr int kLeastColumns = 8192;  // fewer cost less than handing them over
  const int share = ceil_div(kLeastColumns, input.width());
  step.threads.run(ceil_div(count, share), [&](int task, int /*thread*/) {
    for (int index = task * share; index < std::min(count, (task + 1) * share); ++index)
      step.grouped.quantize(step.kernels, input, row(index));
  });
}

class ProjectStage final : public Stage {
 public:
  ProjectStage(const Buffer& input, std::vector<Projection> projections, const ThreadPool& threads, Region& scratch);
  void run(const StepContext& step) override;
  [[nodiscard]] const Bytes* first_reads() const override { return first_reads_.data(); }
  void place_weights(NodeMover& mover) const override;

 private:
  // Which projection a strip of the stage belongs to, and which of its strips it is.
  [[nodiscard]] std::pair<const Projection*, int> locate(int strip) const;
  void run_rows(const StepContext& step, int rows, const Leads& leads) const;

  const Buffer& input_;
  std::vector<Projection> projections_;
  std::vector<LowRank*> adapters_;  // of all the projections
  Region& scratch_;                 // for their reduced rows, which stages may share
  int strips_ = 0;
  size_t weight_bytes_ = 0;
  bool reads_groups_ = false;
  std::vector<Bytes> first_reads_;
};

}  // namespace llmsrv
