#include "convolution.h"

#include <algorithm>

namespace llmsrv {
namespace {

constexpr int kTileRows = 32;
constexpr int kBlockChannels = 512;

void add_products(const float* __restrict x, const float* __restrict factors, int count, float* __restrict sums) {
  for (int i = 0; i < count; ++i) sums[i] += x[i] * factors[i];
}

}  // namespace

ConvolutionStage::ConvolutionStage(const Buffer& x, const Buffer& out, const StatePool& pool, int layer,
                                   ConvolutionWeights weights)
    : x_(x), out_(out), pool_(pool), layer_(layer), weights_(weights) {
  require(weights.taps > 0 && x.width() == out.width() && !x.selected() &&
              pool.floats(layer) == static_cast<size_t>(weights.taps - 1) * x.width(),
          "a convolution does not fit its state");
}

void ConvolutionStage::run_tile(const Tile& tile, int channel, int count) const {
  const Span& span = *tile.span;
  const int held = weights_.taps - 1;
  const size_t width = x_.width();
  const auto stored = [&](int state, int index) { return pool_.at(state, layer_) + index * width + channel; };
  // The inputs that the state holds come first, and then the span's own.
  const auto input = [&](int index) -> const float* {
    return index < held ? stored(span.state, index) : x_.row(tile.span_row + index - held) + channel;
  };
  if (tile.first == 0 && span.position == 0) {
    for (int index = 0; index < held; ++index) std::fill_n(stored(span.state, index), count, 0.0F);
  }
  for (int token = tile.first; token < tile.stop; ++token) {
    float* sums = out_.row(tile.span_row + token) + channel;
    if (weights_.bias) {
      std::copy_n(weights_.bias + channel, count, sums);
    } else {
      std::fill_n(sums, count, 0.0F);
    }
    for (int tap = 0; tap <= held; ++tap) {
      add_products(input(token + tap), weights_.factors + tap * width + channel, count, sums);
    }
  }
  if (tile.first > 0) return;
  const auto keep = [&](int tokens, int state) {
    for (int index = 0; index < held; ++index) std::copy_n(input(tokens + index), count, stored(state, index));
  };
  for (const auto& [tokens, state] : span.saves) keep(tokens, state);
  keep(span.length, span.state);
}

void ConvolutionStage::run(const StepContext& step) {
  const int tile_rows = std::max(kTileRows, weights_.taps);
  std::vector<Tile> tiles;
  int row = 0;
  for (const Span& span : step.batch.spans) {
    for (int first = 0; first < span.length; first += tile_rows) {
      tiles.push_back({&span, row, first, std::min(span.length, first + tile_rows)});
    }
    row += span.length;
  }
  const int blocks = ceil_div(x_.width(), kBlockChannels);
  step.threads.run(static_cast<int>(tiles.size()) * blocks, [&](int task, int /*thread*/) {
    const int channel = task % blocks * kBlockChannels;
    run_tile(tiles[task / blocks], channel, std::min(kBlockChannels, x_.width() - channel));
  });
}

}  // namespace llmsrv
