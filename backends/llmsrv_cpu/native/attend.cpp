#include "attend.h"

#include <algorithm>
#include <cmath>

namespace llmsrv {
namespace {

constexpr int kGroupQueries = 48;  // enough to pay for reading a tile, few enough to stay in cache
constexpr size_t kGroupsPerThread = 4;

}  // namespace

AttendStage::AttendStage(const Buffer& queries, const Buffer& out, const KvPool& pool, int layer, Scoring scoring,
                         AttendScratch& scratch)
    : queries_(queries),
      out_(out),
      pool_(pool),
      layer_(layer),
      shape_(pool.shape(layer)),
      scoring_(scoring),
      scratch_(scratch),
      heads_per_kv_(queries.width() / (shape_.kv_heads * shape_.head_size)),
      group_tokens_(std::max(1, kGroupQueries / std::max(1, heads_per_kv_))),
      group_floats_(static_cast<size_t>(group_tokens_) * heads_per_kv_ * partial_floats(shape_.head_size)) {
  require(queries.width() % (shape_.kv_heads * shape_.head_size) == 0 && out.width() == queries.width(),
          "the query heads do not divide among the KV heads");
}

int AttendStage::first_seen(int position) const {
  if (scoring_.radius) return std::max(0, position - *scoring_.radius);
  return shape_.window ? std::max(0, position + 1 - shape_.window) : 0;
}

int AttendStage::end_seen(const Span& span, int position) const {
  const int end = span.reach();
  if (scoring_.radius) return position + 1 + std::min(*scoring_.radius, end - position - 1);
  if (!scoring_.causal) return end;
  if (!scoring_.images_both_ways) return position + 1;
  const auto image = std::ranges::upper_bound(span.images, position, {}, &std::pair<int, int>::second);
  return image != span.images.end() && image->first <= position ? image->second : position + 1;
}

std::vector<AttendStage::Group> AttendStage::plan(const Batch& batch) const {
  std::vector<Group> groups;
  int row = 0;
  int tasks = 0;
  for (const Span& span : batch.spans) {
    for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      for (int offset = 0; offset < span.length; offset += group_tokens_) {
        const int position = span.position + offset;
        const int tokens = std::min(group_tokens_, span.length - offset);
        const int first_tile = first_seen(position) / kTileTokens;
        const int end_tile = ceil_div(end_seen(span, position + tokens - 1), kTileTokens);
        groups.push_back({&span, row + offset, position, tokens, kv_head, first_tile, end_tile, tasks});
        tasks += end_tile - first_tile;
      }
    }
    row += span.length;
  }
  return groups;
}

float* AttendStage::head_of(const Buffer& buffer, const Group& group, int query) const {
  const int head = group.kv_head * heads_per_kv_ + query % heads_per_kv_;
  return buffer.row(group.row + query / heads_per_kv_) + head * shape_.head_size;
}

void AttendStage::gather_queries(const Group& group, float* queries) const {
  for (int query = 0; query < group.tokens * heads_per_kv_; ++query) {
    const float* head = head_of(queries_, group, query);
    queries =
        std::transform(head, head + shape_.head_size, queries, [scale = scoring_.scale](float x) { return x * scale; });
  }
}

void AttendStage::attend_tile(const StepContext& step, const Group& group, int tile, const float* queries,
                              float* partials) const {
  const int start = tile * kTileTokens;
  AttendTile work{};
  work.key_type = pool_.key_type();
  work.value_type = pool_.value_type();
  work.head_size = shape_.head_size;
  work.cap = scoring_.cap;
  work.bias_radius = scoring_.bias_radius;
  const int end = end_seen(*group.span, group.position + group.tokens - 1);
  const int pages = std::min(kTilePages, ceil_div(end - start, kPageTokens));
  const std::vector<int>& table = group.span->table(shape_.kind());
  for (int index = 0; index < pages; ++index) {
    const int page = table[tile * kTilePages + index];
    work.keys[index] = pool_.keys(page, layer_, group.kv_head);
    work.values[index] = pool_.values(page, layer_, group.kv_head);
    const int next = std::min((tile + 1) * kTilePages + index, (end - 1) / kPageTokens);
    work.next_keys[index] = pool_.keys(table[next], layer_, group.kv_head);
  }
  const int count = group.tokens * heads_per_kv_;
  const int rows_at_once = ceil_div(count, ceil_div(count, kAttendRows));
  for (int query = 0; query < count; query += rows_at_once) {
    work.rows = std::min(rows_at_once, count - query);
    work.queries = queries + query * shape_.head_size;
    for (int row = 0; row < work.rows; ++row) {
      const int position = group.position + (query + row) / heads_per_kv_;
      work.first[row] = std::clamp(first_seen(position) - start, 0, kTileTokens);
      work.last[row] = std::clamp(end_seen(*group.span, position) - start, 0, kTileTokens);
      if (scoring_.position_bias) {
        const int head = group.kv_head * heads_per_kv_ + (query + row) % heads_per_kv_;
        work.bias[row] = scoring_.position_bias + head * (2 * work.bias_radius + 1) + work.bias_radius;
        work.own[row] = position - start;
      }
    }
    step.kernels.attend(work, partials + query * partial_floats(shape_.head_size));
  }
}

void AttendStage::merge_tile(const Kernels& kernels, const Group& group, const float* partials, float* running) const {
  const int stride = partial_floats(shape_.head_size);
  for (int query = 0; query < group.tokens * heads_per_kv_; ++query) {
    kernels.merge(partials + query * stride, shape_.head_size, running + query * stride);
  }
}

void AttendStage::write_out(const Group& group, const float* running) const {
  const int stride = partial_floats(shape_.head_size);
  for (int query = 0; query < group.tokens * heads_per_kv_; ++query, running += stride) {
    float total = running[stride - kLanes + 1];
    if (scoring_.sinks) {
      const double sink = scoring_.sinks[group.kv_head * heads_per_kv_ + query % heads_per_kv_];
      total += static_cast<float>(std::exp(std::min(sink - running[stride - kLanes], 80.0)));
    }
    const float inverse = 1.0F / total;
    std::transform(running, running + shape_.head_size, head_of(out_, group, query),
                   [inverse](float x) { return x * inverse; });
  }
}

void AttendStage::run(const StepContext& step) {
  const std::vector<Group> groups = plan(step.batch);
  const int tasks = groups.back().first_task + groups.back().end_tile - groups.back().first_tile;
  scratch_.per_thread.reserve(sizeof(float) * 3 * group_floats_ * step.threads.size());
  const bool too_few = step.threads.size() > 1 && groups.size() < kGroupsPerThread * step.threads.size();
  if (too_few && tasks > std::ssize(groups)) return run_split(step, groups, tasks);
  run_whole(step, groups);
}

void AttendStage::run_whole(const StepContext& step, const std::vector<Group>& groups) {
  step.threads.run(static_cast<int>(groups.size()), [&](int task, int thread) {
    const Group& group = groups[task];
    float* queries = scratch_.per_thread.data<float>() + 3 * group_floats_ * thread;
    float* running = queries + group_floats_;
    float* partials = running + group_floats_;
    gather_queries(group, queries);
    attend_tile(step, group, group.first_tile, queries, running);
    for (int tile = group.first_tile + 1; tile < group.end_tile; ++tile) {
      attend_tile(step, group, tile, queries, partials);
      merge_tile(step.kernels, group, partials, running);
    }
    write_out(group, running);
  });
}

void AttendStage::run_split(const StepContext& step, const std::vector<Group>& groups, int tasks) {
  const int most_tokens = std::ranges::max(groups, {}, &Group::tokens).tokens;
  const size_t task_floats = group_floats_ / group_tokens_ * most_tokens;
  scratch_.per_tile.reserve(sizeof(float) * task_floats * tasks);
  const auto partials = [&](int task) { return scratch_.per_tile.data<float>() + task_floats * task; };
  std::vector<std::atomic<int>> finished(groups.size());

  step.threads.run(tasks, [&](int task, int thread) {
    const auto index = std::ranges::upper_bound(groups, task, {}, &Group::first_task) - groups.begin() - 1;
    const Group& group = groups[index];
    const int tiles = group.end_tile - group.first_tile;
    float* queries = scratch_.per_thread.data<float>() + 3 * group_floats_ * thread;
    gather_queries(group, queries);
    attend_tile(step, group, group.first_tile + task - group.first_task, queries, partials(task));
    if (++finished[index] < tiles) return;
    for (int tile = 1; tile < tiles; ++tile) {
      merge_tile(step.kernels, group, partials(group.first_task + tile), partials(group.first_task));
    }
    write_out(group, partials(group.first_task));
  });
}

}  // namespace llmsrv
