// Finds the positions that a delayed rope turns each row by. The rows are then turned like any others, one by one.
#pragma once

#include "rotation.h"
#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

class DelayedAngles final : public Stage {
 public:
  DelayedAngles(Rotation rotation, const StatePool& pool, int layer);
  void run(const StepContext& step) override;

  void cos_sin(int row, float* out) const { rotation_.cos_sin(positions_[row], out); }

 private:
  Rotation rotation_;
  const StatePool& pool_;
  int layer_;
  std::vector<std::array<int, 3>> positions_;
};

}  // namespace llmsrv
