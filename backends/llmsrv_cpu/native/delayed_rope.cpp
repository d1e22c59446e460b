#include "delayed_rope.h"

#include <algorithm>

namespace llmsrv {
namespace {

constexpr size_t kAxes = 3;

// A state that was imported may hold any float.
int as_position(float held) { return held >= 0 && held < 0x1p31F ? static_cast<int>(held) : 0; }

}  // namespace

DelayedAngles::DelayedAngles(Rotation rotation, const StatePool& pool, int layer)
    : rotation_(std::move(rotation)), pool_(pool), layer_(layer) {
  require(pool.floats(layer) > 0 && pool.floats(layer) % kAxes == 0, "a delayed rope does not fit its state");
}

void DelayedAngles::run(const StepContext& step) {
  const size_t floats = pool_.floats(layer_);
  positions_.resize(step.tokens());
  int row = 0;
  for (const Span& span : step.batch.spans) {
    float* state = pool_.at(span.state, layer_);
    if (span.position == 0) std::fill_n(state, floats, 0.0F);
    auto save = span.saves.begin();
    for (int done = 1; done <= span.length; ++done, ++row) {
      std::transform(state, state + kAxes, positions_[row].begin(), as_position);
      std::ranges::transform(step.rope_positions(row), std::copy(state + kAxes, state + floats, state),
                             [](int position) { return static_cast<float>(position); });
      if (save != span.saves.end() && save->first == done)
        std::copy_n(state, floats, pool_.at((save++)->second, layer_));
    }
  }
}

}  // namespace llmsrv
