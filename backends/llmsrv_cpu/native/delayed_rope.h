// Finds the positions that a delayed rope turns each row by. The rows are then turned like any others, one by one.
#pragma once

#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

class EarlierPositions final : public Stage {
 public:
  EarlierPositions(const StatePool& pool, int layer);
  void run(const StepContext& step) override;

  [[nodiscard]] const std::array<int, 3>& of_row(int row) const { return positions_[row]; }

 private:
  const StatePool& pool_;
  int layer_;
  std::vector<std::array<int, 3>> positions_;
};

}  // namespace llmsrv
