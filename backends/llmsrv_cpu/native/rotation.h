// Rotary position embedding.
#pragma once

#include <cmath>
#include <vector>

namespace llmsrv {

struct Rotation {
  std::vector<double> frequencies;

  [[nodiscard]] int pairs() const { return static_cast<int>(frequencies.size()); }

  // Writes the cosines, then the sines. Angles are doubles, so far positions lose no precision.
  void cos_sin(int position, float* out) const {
    for (int i = 0; i < pairs(); ++i) {
      out[i] = static_cast<float>(std::cos(position * frequencies[i]));
      out[pairs() + i] = static_cast<float>(std::sin(position * frequencies[i]));
    }
  }
};

}  // namespace llmsrv
