// A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once for all of its own.
#pragma once

#include <deque>

#include "project.h"

namespace llmsrv {

struct Expert {
  std::optional<Affine> gate;  // without one, the function applies to `up`
  Affine up, down;
};

enum class Gating : uint8_t { Softmax, Sigmoid, SqrtSoftplus };

struct Routing {
  int used;
  Activation function;
  bool renormalized;
  const float* gains;               // or nullptr
  float limit = 0;                  // as in Projection
  Gating gating = Gating::Softmax;  // the rest is for the other kinds
  const float* bias = nullptr;
  int groups = 1;
  int used_groups = 1;
  const Buffer* chosen = nullptr;  // the numbers of each row's experts, if they are given
};

// One for all layers, since they run in turn.
class ExpertScratch {
 public:
  enum class Role : uint8_t { Inputs, Hidden, Results };
  Buffer& buffer(const Kernels& kernels, Role role, int width, bool quantized);

 private:
  std::deque<std::pair<Role, Buffer>> buffers_;
};

class ExpertStage final : public Stage {
 public:
  ExpertStage(const Kernels& kernels, const Buffer& x, const Buffer& scores, const std::vector<Expert>& experts,
              Routing routing, ExpertScratch& scratch);
  void run(const StepContext& step) override;
  void place_weights(NodeMover& mover) const override;
  // After `run`: the weighted sum of a row's experts, best first.
  void combine(int row, float* out) const;
  void precede(const ExpertStage& next) { next_ = &next; }

 private:
  struct Choice {
    int expert;
    float share;
    int place;  // its row in the scratch
  };
  // Rows of the scratch that go through one expert in one call.
  struct Piece {
    int expert, first, rows;
  };

  void choose(int row);
  void choose_without_softmax(int row, std::span<Choice> best) const;
  static void find_best(std::span<const float> ranks, std::span<Choice> best);
  [[nodiscard]] std::vector<Piece> sort_by_expert(const Kernels& kernels);
  static void project(const StepContext& step, std::span<const Piece> pieces, const Buffer& input,
                      const std::vector<Projection>& projections);
  void request(const StepContext& step, std::span<const Piece> pieces) const;
  void request_first(const StepContext& step, size_t bytes) const;
  void run_paged(const StepContext& step, std::span<const Piece> pieces) const;

  const Buffer& x_;
  const Buffer& scores_;
  Routing routing_;
  Buffer &inputs_, &hidden_, &results_;
  const ExpertStage* next_ = nullptr;  // of the following layer
  bool reads_floats_;
  bool paged_ = false;                   // some expert may be on disk
  std::vector<Projection> ups_, downs_;  // by expert
  std::vector<Choice> choices_;          // [row][used]
};

}  // namespace llmsrv
