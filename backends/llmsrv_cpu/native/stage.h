// A program is a list of stages. Each one's tasks run in parallel, and the next starts when they are done.
#pragma once

#include <array>
#include <stdexcept>
#include <vector>

#include "batch.h"
#include "grouped_rows.h"
#include "lead_tuner.h"
#include "numa.h"
#include "thread_pool.h"

namespace llmsrv {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

enum class Lookup : uint8_t { Token, Position, TokenType };

struct StepContext {
  const Kernels& kernels;
  ThreadPool& threads;
  const Batch& batch;
  GroupedRows& grouped;
  LeadTuner& tuner;
  std::vector<int> positions;             // of each token, for rope and learned positions
  std::array<std::vector<int>, 2> cells;  // of each token, in full layers and in those with a window
  std::vector<int> selection;             // the rows of logits requests, then the last hidden rows
  std::vector<const float*> embeddings;   // for each token its own, or nullptr; empty if there are none
  // For each adapter, the rows that use it: of all rows, and of the selected ones.
  std::array<std::vector<std::vector<int>>, 2> adapted{};

  [[nodiscard]] int tokens() const { return static_cast<int>(positions.size()); }
  [[nodiscard]] int rows(bool selected) const { return selected ? static_cast<int>(selection.size()) : tokens(); }
  [[nodiscard]] const float* embedding(int row) const { return embeddings.empty() ? nullptr : embeddings[row]; }
  [[nodiscard]] std::array<int, 3> rope_positions(int row) const {
    if (batch.yx_positions.empty()) return {positions[row], positions[row], positions[row]};
    return {positions[row], batch.yx_positions[size_t{2} * row], batch.yx_positions[size_t{2} * row + 1]};
  }
  [[nodiscard]] const std::vector<int>& indices(Lookup by) const {
    if (by == Lookup::Position) return positions;
    return by == Lookup::Token ? batch.tokens : batch.token_types;
  }
};

class Stage {
 public:
  Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  virtual ~Stage() = default;
  virtual void run(const StepContext& step) = 0;
  // The weights that each thread reads first when there are few tokens, or nullptr.
  [[nodiscard]] virtual const Bytes* first_reads() const { return nullptr; }
  // Says which thread reads which weights when there are few tokens.
  virtual void place_weights(NodeMover& /*mover*/) const {}
};

}  // namespace llmsrv
