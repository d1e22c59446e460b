// Rotary position embedding.
#pragma once

#include <array>
#include <cmath>
#include <vector>

namespace llmsrv {

struct Rotation {
  std::vector<double> frequencies;
  std::vector<int> axes{};  // for each frequency, which of the three positions it goes by; empty is the first

  bool operator==(const Rotation&) const = default;

  [[nodiscard]] int pairs() const { return static_cast<int>(frequencies.size()); }

  // Writes the cosines, then the sines. Angles are doubles, so far positions lose no precision.
  void cos_sin(int position, float* out) const { cos_sin({position, position, position}, out); }

  void cos_sin(const std::array<int, 3>& positions, float* out) const {
    for (int i = 0; i < pairs(); ++i) {
      const int position = positions.at(axes.empty() ? 0 : axes[i]);
      out[i] = static_cast<float>(std::cos(position * frequencies[i]));
      out[pairs() + i] = static_cast<float>(std::sin(position * frequencies[i]));
    }
  }
};

}  // namespace llmsrv
