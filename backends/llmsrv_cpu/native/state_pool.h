// Recurrent states. One keeps all layers together, in the neutral layout. Only a delta net's differs: it has the
// convolution's last inputs as [taps - 1][channels], then [value head][block of columns][key size][kStateColumns], so
// that a block is one run of the first-level cache.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "batch.h"
#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace llmsrv {

constexpr int kMostStateHead = 256;
constexpr int kMostTaps = 8;

struct DeltaShape {
  int key_heads, value_heads, key_size, value_size, taps;

  [[nodiscard]] int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  [[nodiscard]] size_t recent_floats() const { return static_cast<size_t>(taps - 1) * channels(); }
  [[nodiscard]] size_t head_floats() const { return static_cast<size_t>(key_size) * value_size; }
  [[nodiscard]] size_t floats() const { return recent_floats() + value_heads * head_floats(); }
};

using StateShape = std::variant<size_t, DeltaShape>;  // a number of floats, or a delta net's two states

class StatePool {
 public:
  StatePool(std::vector<StateShape> shapes, int states);

  [[nodiscard]] const DeltaShape& delta_shape(int layer) const;
  [[nodiscard]] size_t floats(int layer) const { return offsets_.at(layer + 1) - offsets_.at(layer); }
  [[nodiscard]] size_t cell_bytes() const { return sizeof(float) * offsets_.back(); }
  [[nodiscard]] float* at(int state, int layer) const {
    return memory_.data<float>() + state * starts_.back() + starts_[layer];
  }

  void check(const Span& span) const;
  void apply(ThreadPool& threads, std::span<const Move> moves) const;
  void export_cells(ThreadPool& threads, std::span<const int> cells, uint8_t* out) const;
  void import_cells(ThreadPool& threads, std::span<const int> cells, const uint8_t* data) const;

 private:
  void check_cells(int first, int count) const;
  // Calls copy(in the pool, offset in the neutral layout, bytes) for each run that the two have alike.
  template <class Copy>
  void transfer(ThreadPool& threads, std::span<const int> cells, const Copy& copy) const;

  std::vector<StateShape> shapes_;
  std::vector<size_t> offsets_{0};  // of each layer in the neutral layout
  std::vector<size_t> starts_{0};   // and in the pool, at whole vectors, so that no load straddles cache lines
  int states_;
  Region memory_;
};

}  // namespace llmsrv
