// The native twins of llmsrv.graph.batch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace llmsrv {

struct Span {
  int position, length;
  std::vector<int> pages;
};

struct Move {
  int source, target, length, position_delta;
};

struct Want {
  int row, top_k;
  std::span<const uint32_t> allowed;  // empty admits every token
  int report;                         // -1 for no report
};

struct Batch {
  std::vector<int> tokens;
  std::vector<Span> spans;
  std::vector<Want> wants;
  std::vector<Move> moves;
  std::span<const float> hidden;
  std::vector<int> state_rows;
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
  std::vector<float> hidden, states;
};

}  // namespace llmsrv
