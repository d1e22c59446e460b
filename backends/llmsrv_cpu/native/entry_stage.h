// Shares among threads the work of comparing each token's queries with its entries, a tile of entries at a time.
// A token's tiles depend only on its position and its choice, and their results are joined in order.
#pragma once

#include "entry_pool.h"
#include "stage.h"

namespace llmsrv {

struct Token {
  const Span* span;
  int row, position;
};

// One cache, with the value that has each token's latest entry.
struct EntrySource {
  const EntryPool* pool;
  int layer;
  const Buffer* latest;

  [[nodiscard]] const EntryShape& shape() const { return pool->shape(layer); }
  // Counts the entries whose blocks have ended.
  [[nodiscard]] int ended(const Token& token) const { return (token.position + 1) / shape().ratio; }
  void read(const Token& token, int entry, float* out) const;
};

// One for all layers, since they run in turn.
struct EntryScratch {
  Region per_thread, results;
};

class EntryStage : public Stage {
 public:
  void run(const StepContext& step) final;

 protected:
  EntryStage(const Buffer& queries, float scale, std::vector<EntrySource> sources, EntryScratch& scratch);

  [[nodiscard]] virtual int entry_count(const Token& token) const = 0;
  virtual void read_entry(const Token& token, int index, float* out) const = 0;
  [[nodiscard]] virtual size_t floats_per_tile() const = 0;
  // `queries` is [panel of 16 heads][size][16], scaled, and with zeros for the heads that are missing.
  virtual void run_tile(const Kernels& kernels, const Token& token, const EntryTile& tile, const float* queries,
                        float* results) const = 0;
  // Takes the results of all of a token's tiles, end to end.
  virtual void finish(const Kernels& kernels, const Token& token, float* results) const = 0;

  [[nodiscard]] const std::vector<EntrySource>& sources() const { return sources_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int heads() const { return queries_.width() / size_; }
  [[nodiscard]] int tile_count(const Token& token) const;

 private:
  [[nodiscard]] size_t query_floats() const { return static_cast<size_t>(round_up(heads(), kLanes)) * size_; }
  [[nodiscard]] int entry_stride() const { return size_ + kLanes; }  // so that a column uses all the cache's sets
  [[nodiscard]] size_t thread_floats() const;
  [[nodiscard]] float* scratch_of(int thread) const;
  void arrange_queries(int row, int thread) const;
  void gather_and_run(const Kernels& kernels, const Token& token, int tile, int thread, float* results) const;
  void run_whole(const StepContext& step, const std::vector<Token>& tokens) const;
  void run_split(const StepContext& step, const std::vector<Token>& tokens) const;

  const Buffer& queries_;
  float scale_;
  std::vector<EntrySource> sources_;
  int size_;
  EntryScratch& scratch_;
};

}  // namespace llmsrv
