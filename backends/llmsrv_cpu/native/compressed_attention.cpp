#include "compressed_attention.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

namespace llmsrv {

TopEntriesStage::TopEntriesStage(const Buffer& queries, const Buffer& weights, const EntrySource& keys,
                                 const Buffer& out, EntryScratch& scratch)
    : EntryStage(queries, 1, {keys}, scratch), weights_(weights), out_(out) {
  require(weights.width() == heads() && out.width() > 0 && !keys.shape().window, "the indexer's inputs do not fit");
}

// Nothing is scored as long as all entries are chosen.
int TopEntriesStage::entry_count(const Token& token) const {
  const int ended = sources()[0].ended(token);
  return ended > out_.width() ? ended : 0;
}

void TopEntriesStage::read_entry(const Token& token, int index, float* out) const {
  sources()[0].read(token, index, out);
}

void TopEntriesStage::run_tile(const Kernels& kernels, const Token& token, const EntryTile& tile, const float* queries,
                               float* results) const {
  std::fill_n(results, tile.count, 0.0F);
  for (int head = 0; head < heads(); head += kLanes) {
    kernels.score_entries(tile, queries + head * size(), weights_.row(token.row) + head, results);
  }
}

void TopEntriesStage::finish(const Kernels& /*kernels*/, const Token& token, float* results) const {
  const int wanted = out_.width();
  const int ended = sources()[0].ended(token);
  float* chosen = out_.row(token.row);
  if (ended <= wanted) {
    std::iota(chosen, chosen + ended, 0.0F);
    std::fill(chosen + ended, chosen + wanted, -1.0F);
    return;
  }
  const std::span scores(results, ended);
  std::ranges::replace_if(
      scores, [](float score) { return std::isnan(score); }, -std::numeric_limits<float>::infinity());
  std::vector<float> ranked(scores.begin(), scores.end());
  std::ranges::nth_element(ranked, ranked.begin() + wanted - 1, std::greater{});
  const float least = ranked[wanted - 1];
  auto ties = std::count(ranked.begin(), ranked.begin() + wanted, least);
  for (int entry = 0; entry < ended; ++entry) {
    if (scores[entry] > least || (scores[entry] == least && ties-- > 0)) *chosen++ = static_cast<float>(entry);
  }
}

CompressedAttentionStage::CompressedAttentionStage(const Buffer& queries, std::vector<EntrySource> sources,
                                                   EntryScoring scoring, const Buffer& out, EntryScratch& scratch)
    : EntryStage(queries, scoring.scale, std::move(sources), scratch), scoring_(scoring), out_(out) {
  const EntryShape& window = this->sources()[0].shape();
  require(out.width() == queries.width() && window.window > 0 && window.ratio == 1,
          "compressed attention needs a window of single tokens");
}

int CompressedAttentionStage::window_count(const Token& token) const {
  return std::min(token.position + 1, sources()[0].shape().window);
}

int CompressedAttentionStage::entry_count(const Token& token) const {
  const int ended = sources().size() > 1 ? sources()[1].ended(token) : 0;
  return window_count(token) + (scoring_.chosen ? std::min(ended, scoring_.chosen->width()) : ended);
}

void CompressedAttentionStage::read_entry(const Token& token, int index, float* out) const {
  int entry = index - window_count(token);
  if (entry < 0) return sources()[0].read(token, token.position + 1 + entry, out);
  if (scoring_.chosen) {
    const float number = scoring_.chosen->row(token.row)[entry];
    const int ended = sources()[1].ended(token);
    entry = number >= 0 && number < static_cast<float>(ended) ? static_cast<int>(number) : 0;  // it is only a value
  }
  sources()[1].read(token, entry, out);
}

size_t CompressedAttentionStage::floats_per_tile() const {
  return static_cast<size_t>(round_up(heads(), kLanes)) * partial_floats(size());
}

void CompressedAttentionStage::run_tile(const Kernels& kernels, const Token& /*token*/, const EntryTile& tile,
                                        const float* queries, float* results) const {
  for (int head = 0; head < heads(); head += kLanes) {
    kernels.attend_entries(tile, queries + head * size(), results + head * partial_floats(size()));
  }
}

void CompressedAttentionStage::finish(const Kernels& kernels, const Token& token, float* results) const {
  const int tiles = tile_count(token);
  for (int head = 0; head < heads(); ++head) {
    float* running = results + head * partial_floats(size());
    for (int tile = 1; tile < tiles; ++tile) kernels.merge(running + tile * floats_per_tile(), size(), running);
    const double sink = std::exp(std::min(double{scoring_.sinks[head]} - running[size()], 80.0));
    const float inverse = 1.0F / (running[size() + 1] + static_cast<float>(sink));
    std::transform(running, running + size(), out_.row(token.row) + head * size(),
                   [inverse](float x) { return x * inverse; });
  }
}

}  // namespace llmsrv
