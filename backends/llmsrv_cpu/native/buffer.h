// One activation: [rows][width] as floats, as quantized blocks, or both, whichever its readers need.
#pragma once

#include "kernels.h"
#include "memory.h"

namespace llmsrv {

class Buffer {
 public:
  Buffer(const Kernels& kernels, int width, bool quantized, bool selected)
      : kernels_(kernels), width_(width), quantized_(quantized), selected_(selected) {}

  [[nodiscard]] int width() const { return width_; }
  // Rows are padded to whole blocks with zeros, which every kernel keeps zero.
  [[nodiscard]] int stride() const { return round_up(width_, kBlockColumns); }
  // From one row to the next. At a multiple of 4 KB, a strip's column of rows would all fall in a few sets of each
  // cache.
  [[nodiscard]] int pitch() const { return stride() + (stride() % 1024 ? 0 : kStripRows); }
  [[nodiscard]] bool quantized() const { return quantized_; }
  // Whether it has only the selected rows, and not one for each token.
  [[nodiscard]] bool selected() const { return selected_; }

  void reserve(int rows) {
    floats_.reserve(sizeof(float) * rows * pitch());
    if (quantized_)
      blocks_.reserve(sizeof(QuantBlock) * round_up(rows, kernels_.tile_tokens) * (stride() / kBlockColumns));
  }

  [[nodiscard]] float* row(int index) const { return floats_.data<float>() + static_cast<size_t>(index) * pitch(); }

  // Brings the quantized form, if there is one, up to date with these values.
  void quantize(int index, int column, const float* values, int count) const {
    if (quantized_) kernels_.quantize(values, count, block(index, column));
  }

  [[nodiscard]] MatmulInput input(int first, int count) const {
    return {row(first), pitch(), quantized_ ? block(first, 0) : nullptr, count};
  }

 private:
  [[nodiscard]] QuantBlock* block(int index, int column) const {
    const int tile = kernels_.tile_tokens;
    const size_t tile_start = static_cast<size_t>(index / tile) * (stride() / kBlockColumns);
    return blocks_.data<QuantBlock>() + (tile_start + column / kBlockColumns) * tile + index % tile;
  }

  const Kernels& kernels_;
  int width_;
  bool quantized_, selected_;
  Region floats_, blocks_;
};

}  // namespace llmsrv
