#include "entry_stage.h"

#include <algorithm>
#include <atomic>

namespace llmsrv {
namespace {

constexpr int kTokensPerThread = 2;  // with fewer, the threads share each token's tiles

}  // namespace

void EntrySource::read(const Token& token, int entry, float* out) const {
  if (entry < ended(token) - 1) return pool->read(layer, *token.span, entry, out);
  std::copy_n(latest->row(token.row), latest->width(), out);
}

EntryStage::EntryStage(const Buffer& queries, float scale, std::vector<EntrySource> sources, EntryScratch& scratch)
    : queries_(queries),
      scale_(scale),
      sources_(std::move(sources)),
      size_(sources_.at(0).shape().size),
      scratch_(scratch) {
  for (const EntrySource& source : sources_) {
    require(source.shape().size == size_ && source.latest->width() == size_ && queries.width() % size_ == 0,
            "queries or entries do not fit their cache");
  }
}

int EntryStage::tile_count(const Token& token) const { return std::max(1, ceil_div(entry_count(token), kTileEntries)); }

size_t EntryStage::thread_floats() const { return query_floats() + static_cast<size_t>(kTileEntries) * entry_stride(); }

float* EntryStage::scratch_of(int thread) const { return scratch_.per_thread.data<float>() + thread_floats() * thread; }

void EntryStage::arrange_queries(int row, int thread) const {
  float* panel = scratch_of(thread);
  for (int first = 0; first < heads(); first += kLanes) {
    const int lanes = std::min(kLanes, heads() - first);
    const float* head = queries_.row(row) + static_cast<size_t>(first) * size_;
    for (int d = 0; d < size_; ++d, panel += kLanes) {
      for (int lane = 0; lane < lanes; ++lane) panel[lane] = head[lane * size_ + d] * scale_;
      std::fill(panel + lanes, panel + kLanes, 0.0F);
    }
  }
}

void EntryStage::gather_and_run(const Kernels& kernels, const Token& token, int tile, int thread,
                                float* results) const {
  float* entries = scratch_of(thread) + query_floats();
  const int first = tile * kTileEntries;
  const int count = std::min(kTileEntries, entry_count(token) - first);
  for (int index = 0; index < count; ++index) read_entry(token, first + index, entries + index * entry_stride());
  run_tile(kernels, token, {entries, entry_stride(), count, size_}, scratch_of(thread),
           results + tile * floats_per_tile());
}

void EntryStage::run(const StepContext& step) {
  std::vector<Token> tokens;
  for (const Span& span : step.batch.spans) {
    for (int offset = 0; offset < span.length; ++offset) {
      tokens.push_back({&span, static_cast<int>(tokens.size()), span.position + offset});
    }
  }
  step.threads.run(ceil_div(step.tokens(), kPageTokens), [&](int task, int /*thread*/) {
    for (int row = task * kPageTokens; row < std::min(step.tokens(), (task + 1) * kPageTokens); ++row) {
      for (const EntrySource& source : sources_) {
        source.pool->write(source.layer, *tokens[row].span, tokens[row].position, source.latest->row(row));
      }
    }
  });
  scratch_.per_thread.reserve(sizeof(float) * thread_floats() * step.threads.size());
  if (step.tokens() < kTokensPerThread * step.threads.size()) return run_split(step, tokens);
  run_whole(step, tokens);
}

void EntryStage::run_whole(const StepContext& step, const std::vector<Token>& tokens) const {
  const size_t floats = floats_per_tile() * tile_count(std::ranges::max(tokens, {}, &Token::position));
  scratch_.results.reserve(sizeof(float) * floats * step.threads.size());
  step.threads.run(step.tokens(), [&](int row, int thread) {
    const Token& token = tokens[row];
    float* results = scratch_.results.data<float>() + floats * thread;
    arrange_queries(row, thread);
    for (int tile = 0; tile < tile_count(token); ++tile) gather_and_run(step.kernels, token, tile, thread, results);
    finish(step.kernels, token, results);
  });
}

void EntryStage::run_split(const StepContext& step, const std::vector<Token>& tokens) const {
  std::vector<int> first_tasks{0};
  for (const Token& token : tokens) first_tasks.push_back(first_tasks.back() + tile_count(token));
  scratch_.results.reserve(sizeof(float) * floats_per_tile() * first_tasks.back());
  std::vector<std::atomic<int>> finished(tokens.size());
  std::vector<int> arranged_rows(step.threads.size(), -1);
  step.threads.run(first_tasks.back(), [&](int task, int thread) {
    const int row = static_cast<int>(std::ranges::upper_bound(first_tasks, task) - first_tasks.begin()) - 1;
    float* results = scratch_.results.data<float>() + floats_per_tile() * first_tasks[row];
    if (std::exchange(arranged_rows[thread], row) != row) arrange_queries(row, thread);
    gather_and_run(step.kernels, tokens[row], task - first_tasks[row], thread, results);
    if (++finished[row] == tile_count(tokens[row])) finish(step.kernels, tokens[row], results);
  });
}

}  // namespace llmsrv
