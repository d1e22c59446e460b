// Attention to chosen blocks. The tokens that a query sees are laid end to end, in pages and tiles of their own, which
// go through the kernels of dense attention. Tiles are fixed by the query alone, and merged in rising order.
#pragma once

#include "attend.h"

namespace llmsrv {

class SparseAttendStage final : public Stage {
 public:
  SparseAttendStage(const Buffer& queries, const Buffer& blocks, const Buffer& out, const KvPool& pool, int layer,
                    int block, float scale, AttendScratch& scratch);
  void run(const StepContext& step) override;

 private:
  struct Query {
    const Span* span;
    int row;
    int chosen;  // blocks
    int whole;   // blocks up to it, which is also the number of the unfinished one
    int tokens;  // that it sees
  };

  // Tokens that are neighbours both in a page of the pool and in a page of the query's.
  struct Run {
    int page, lane, length;
  };

  [[nodiscard]] Query plan(const Span& span, int row, int position) const;
  [[nodiscard]] Run run_at(const Query& query, int place, int end) const;
  void copy_run(const Run& run, int kv_head, uint8_t* page, int lane) const;
  void attend_tile(const Kernels& kernels, const Query& query, int kv_head, int tile, uint8_t* room,
                   float* partials) const;
  void write_out(const Kernels& kernels, const Query& query, int kv_head, float* partials) const;
  void run_wave(const StepContext& step, std::span<const Query> wave);

  const Buffer& queries_;
  const Buffer& blocks_;
  const Buffer& out_;
  const KvPool& pool_;
  int layer_, block_;
  float scale_;
  AttendScratch& scratch_;
  int kv_heads_, size_, heads_per_kv_;
  size_t key_bytes_, value_bytes_;  // of one head of one token
  size_t page_bytes_;               // of one head
  size_t tile_floats_;              // the partials of the heads that share a KV head
};

}  // namespace llmsrv
