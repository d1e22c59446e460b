// The native forms of the classes in llmsrv.backend.batch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace llmsrv {

enum class CacheKind : uint8_t { Full, Window, State };

struct Span {
  int position, length;
  std::vector<int> pages;
  std::vector<int> window_pages{};  // empty if they are the same
  int state = 0;
  std::vector<std::pair<int, int>> saves{};
  std::vector<std::pair<int, int>> images{};
  int seen = 0;

  [[nodiscard]] int reach() const { return std::max(position + length, seen); }
  [[nodiscard]] const std::vector<int>& table(CacheKind kind) const {
    return kind == CacheKind::Full || window_pages.empty() ? pages : window_pages;
  }
};

struct Move {
  int source, target, length, position_delta;
  CacheKind kind = CacheKind::Full;
};

struct LogitsRequest {
  int row, top_k;
  std::span<const uint32_t> allowed;  // empty admits every token
  int report;                         // -1 for no report
};

struct Batch {
  std::vector<int> tokens;
  std::vector<Span> spans;
  std::vector<LogitsRequest> logits_requests;
  std::vector<Move> moves;
  std::vector<std::span<const float>> inputs;  // in the order in which the program reads them
  std::vector<int> last_hidden_rows;
  std::vector<int> token_types{};
  std::vector<int> positions{};  // empty if they are the cache indices
  std::vector<int> embedding_rows{};
  std::span<const float> embeddings{};
  std::span<const int> yx_positions{};  // empty if they are the positions
  int part = 0;
};

struct Ranking {
  std::vector<int> ids;
  std::vector<float> logits;
};

struct Scores {
  Ranking candidates, report;
  std::vector<float> all_logits;
  double log_sum_exp = 0;
};

struct StepResult {
  std::vector<Scores> scores;
  std::vector<std::vector<float>> outputs;
  std::vector<float> last_hidden;
};

}  // namespace llmsrv
