// The indexer, which chooses entries, and attention over a window and those entries.
#pragma once

#include "entry_stage.h"

namespace llmsrv {

class TopEntriesStage final : public EntryStage {
 public:
  TopEntriesStage(const Buffer& queries, const Buffer& weights, const EntrySource& keys, const Buffer& out,
                  EntryScratch& scratch);

 private:
  [[nodiscard]] int entry_count(const Token& token) const override;
  void read_entry(const Token& token, int index, float* out) const override;
  [[nodiscard]] size_t floats_per_tile() const override { return kTileEntries; }
  void run_tile(const Kernels& kernels, const Token& token, const EntryTile& tile, const float* queries,
                float* results) const override;
  void finish(const Kernels& kernels, const Token& token, float* results) const override;

  const Buffer &weights_, &out_;
};

struct EntryScoring {
  float scale;
  const float* sinks;
  const Buffer* chosen;  // or nullptr
};

class CompressedAttentionStage final : public EntryStage {
 public:
  // The first source is the window, and the second, if there is one, has the compressed entries.
  CompressedAttentionStage(const Buffer& queries, std::vector<EntrySource> sources, EntryScoring scoring,
                           const Buffer& out, EntryScratch& scratch);

 private:
  [[nodiscard]] int window_count(const Token& token) const;
  [[nodiscard]] int entry_count(const Token& token) const override;
  void read_entry(const Token& token, int index, float* out) const override;
  [[nodiscard]] size_t floats_per_tile() const override;
  void run_tile(const Kernels& kernels, const Token& token, const EntryTile& tile, const float* queries,
                float* results) const override;
  void finish(const Kernels& kernels, const Token& token, float* results) const override;

  EntryScoring scoring_;
  const Buffer& out_;
};

}  // namespace llmsrv
