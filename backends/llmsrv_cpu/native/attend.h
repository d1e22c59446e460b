// Shares attention out by sequence, KV head and block of queries, and by tile of context when those are too few.
// A latent cache has one KV head for all queries, so even the heads of one token may be shared out.
// Tiles are always merged in rising order, so both ways give the same bits.
#pragma once

#include <optional>

#include "kv_pool.h"
#include "stage.h"

namespace llmsrv {

// One for all layers, since they run in turn.
struct AttendScratch {
  Region per_thread, per_tile;
};

struct Scoring {
  float scale;
  float cap = 0;                 // 0 is none
  const float* sinks = nullptr;  // one for each head
  bool causal = true;
  std::optional<int> radius;             // of what a token sees, if it is not causal
  const float* position_bias = nullptr;  // [heads][2 * bias_radius + 1]
  int bias_radius = 0;
  bool images_both_ways = false;
};

class AttendStage final : public Stage {
 public:
  AttendStage(const Buffer& queries, const Buffer& out, const KvPool& pool, int layer, Scoring scoring,
              AttendScratch& scratch);
  void run(const StepContext& step) override;

 private:
  // Consecutive tokens of one sequence, with the query heads that share one KV head.
  struct Group {
    const Span* span;
    int row, position, tokens, kv_head;
    int first_tile, end_tile;
    int first_task;            // when split by tile
    int first_query, queries;  // that it takes, of those numbered token * heads_per_kv_ + head
  };

  [[nodiscard]] std::vector<Group> plan(const Batch& batch, int most_queries) const;
  [[nodiscard]] static int count_tasks(const std::vector<Group>& groups);
  [[nodiscard]] size_t task_floats(const std::vector<Group>& groups) const;
  [[nodiscard]] bool splits_heads(const std::vector<Group>& groups, size_t enough) const;
  [[nodiscard]] int head_number(const Group& group, int query) const;
  [[nodiscard]] int first_seen(int position) const;
  [[nodiscard]] int end_seen(const Span& span, int position) const;
  [[nodiscard]] float* head_of(const Buffer& buffer, int size, const Group& group, int query) const;
  void gather_queries(const Group& group, float* queries) const;
  void attend_tile(const StepContext& step, const Group& group, int tile, const float* queries, float* partials) const;
  void merge_tile(const Kernels& kernels, const Group& group, const float* partials, float* running) const;
  void write_out(const Group& group, const float* running) const;
  void run_whole(const StepContext& step, const std::vector<Group>& groups);
  void run_split(const StepContext& step, const std::vector<Group>& groups, int tasks);

  const Buffer& queries_;
  const Buffer& out_;
  const KvPool& pool_;
  int layer_;
  const CacheShape& shape_;
  Scoring scoring_;
  AttendScratch& scratch_;
  int heads_per_kv_, group_tokens_;
  size_t group_floats_;  // room for one group's queries or partials
};

}  // namespace llmsrv
