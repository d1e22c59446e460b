#include "attend.h"

#include <algorithm>
#include <cmath>

namespace llmsrv {
namespace {

constexpr int kGroupQueries = 48;  // enough to pay for reading a tile, few enough to stay in cache
constexpr size_t kGroupsPerThread = 4;
constexpr size_t kMostSplitFloats = size_t{64} << 20;  // of partials, beyond which a latent cache's heads are split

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
      group_floats_(static_cast<size_t>(group_tokens_) * heads_per_kv_ *
                    partial_floats(std::max(shape_.head_size, shape_.value_size))) {
  require(queries.width() % (shape_.kv_heads * shape_.head_size) == 0 &&
              out.width() == heads_per_kv_ * shape_.kv_heads * shape_.value_size,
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

std::vector<AttendStage::Group> AttendStage::plan(const Batch& batch, int most_queries) const {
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
        const int queries = tokens * heads_per_kv_;
        const int at_once = ceil_div(queries, ceil_div(queries, most_queries));
        for (int first = 0; first < queries; first += at_once) {
          groups.push_back({&span, row + offset, position, tokens, kv_head, first_tile, end_tile, tasks, first,
                            std::min(at_once, queries - first)});
          tasks += end_tile - first_tile;
        }
      }
    }
    row += span.length;
  }
  return groups;
}

int AttendStage::count_tasks(const std::vector<Group>& groups) {
  return groups.back().first_task + groups.back().end_tile - groups.back().first_tile;
}

size_t AttendStage::task_floats(const std::vector<Group>& groups) const {
  return static_cast<size_t>(std::ranges::max(groups, {}, &Group::queries).queries) * partial_floats(shape_.value_size);
}

// Splitting by tile is better, since each tile is then read once, but tiles may be too few, or their partials too
// large.
bool AttendStage::splits_heads(const std::vector<Group>& groups, size_t enough) const {
  if (!shape_.is_latent || groups.size() >= enough) return false;
  const size_t tasks = count_tasks(groups);
  return tasks < enough || tasks * task_floats(groups) > kMostSplitFloats;
}

int AttendStage::head_number(const Group& group, int query) const {
  return group.kv_head * heads_per_kv_ + (group.first_query + query) % heads_per_kv_;
}

float* AttendStage::head_of(const Buffer& buffer, int size, const Group& group, int query) const {
  return buffer.row(group.row + (group.first_query + query) / heads_per_kv_) + head_number(group, query) * size;
}

void AttendStage::gather_queries(const Group& group, float* queries) const {
  for (int query = 0; query < group.queries; ++query) {
    const float* head = head_of(queries_, shape_.head_size, group, query);
    queries =
        std::transform(head, head + shape_.head_size, queries, [scale = scoring_.scale](float x) { return x * scale; });
  }
}

void AttendStage::attend_tile(const StepContext& step, const Group& group, int tile, const float* queries,
                              float* partials) const {
  const int start = tile * kTileTokens;
  AttendTile work{};
  work.key_type = pool_.key_type();
  work.value_type = pool_.row_type(layer_);
  work.head_size = shape_.head_size;
  work.value_size = shape_.value_size;
  work.row_stride = pool_.row_stride(layer_);
  work.is_latent = shape_.is_latent;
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
    // A latent tile is so large that the next one would push it out of the cache between two passes.
    work.next_keys[index] = shape_.is_latent ? work.values[index] : pool_.keys(table[next], layer_, group.kv_head);
  }
  const int count = group.queries;
  const int rows_at_once = ceil_div(count, ceil_div(count, kAttendRows));
  for (int query = 0; query < count; query += rows_at_once) {
    work.rows = std::min(rows_at_once, count - query);
    work.queries = queries + query * shape_.head_size;
    for (int row = 0; row < work.rows; ++row) {
      const int position = group.position + (group.first_query + query + row) / heads_per_kv_;
      work.first[row] = std::clamp(first_seen(position) - start, 0, kTileTokens);
      work.last[row] = std::clamp(end_seen(*group.span, position) - start, 0, kTileTokens);
      if (scoring_.position_bias) {
        const int head = head_number(group, query + row);
        work.bias[row] = scoring_.position_bias + head * (2 * work.bias_radius + 1) + work.bias_radius;
        work.own[row] = position - start;
      }
    }
    step.kernels.attend(work, partials + query * partial_floats(shape_.value_size));
  }
}

void AttendStage::merge_tile(const Kernels& kernels, const Group& group, const float* partials, float* running) const {
  const int stride = partial_floats(shape_.value_size);
  for (int query = 0; query < group.queries; ++query) {
    kernels.merge(partials + query * stride, shape_.value_size, running + query * stride);
  }
}

void AttendStage::write_out(const Group& group, const float* running) const {
  const int stride = partial_floats(shape_.value_size);
  for (int query = 0; query < group.queries; ++query, running += stride) {
    float total = running[stride - kLanes + 1];
    if (scoring_.sinks) {
      const double sink = scoring_.sinks[head_number(group, query)];
      total += static_cast<float>(std::exp(std::min(sink - running[stride - kLanes], 80.0)));
    }
    const float inverse = 1.0F / total;
    std::transform(running, running + shape_.value_size, head_of(out_, shape_.value_size, group, query),
                   [inverse](float x) { return x * inverse; });
  }
}

void AttendStage::run(const StepContext& step) {
  const size_t enough = step.threads.size() > 1 ? kGroupsPerThread * step.threads.size() : 1;
  std::vector<Group> groups = plan(step.batch, group_tokens_ * heads_per_kv_);
  if (splits_heads(groups, enough)) groups = plan(step.batch, kAttendRows);
  const int tasks = count_tasks(groups);
  scratch_.per_thread.reserve(sizeof(float) * 3 * group_floats_ * step.threads.size());
  if (groups.size() < enough && tasks > std::ssize(groups)) return run_split(step, groups, tasks);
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
  const size_t floats = task_floats(groups);
  scratch_.per_tile.reserve(sizeof(float) * floats * tasks);
  const auto partials = [&](int task) { return scratch_.per_tile.data<float>() + floats * task; };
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
