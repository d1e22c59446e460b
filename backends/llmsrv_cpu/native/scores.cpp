#include "scores.h"

#include <algorithm>
#include <limits>

namespace llmsrv {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

bool admits(std::span<const uint32_t> allowed, int id) { return allowed.empty() || (allowed[id / 32] >> id % 32 & 1); }

Ranking best(const Kernels& kernels, const float* logits, int padded, size_t count, std::span<const uint32_t> allowed) {
  const auto better = [logits](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); };
  Ranking ranking;
  std::vector<int>& ids = ranking.ids;
  float bound = kNever;  // once `count` ids are known, a later one must beat the worst of them
  for (int start = 0; (start = kernels.skip_at_most(logits, start, padded, bound)) < padded; start += kLanes) {
    for (int id = start; id < start + kLanes; ++id) {
      if (logits[id] > bound && admits(allowed, id)) ids.push_back(id);
    }
    if (ids.size() >= 2 * count) {
      std::nth_element(ids.begin(), ids.begin() + static_cast<ptrdiff_t>(count - 1), ids.end(), better);
      ids.resize(count);
      bound = logits[ids.back()];
    }
  }
  std::ranges::sort(ids, better);
  ids.resize(std::min(count, ids.size()));
  for (const int id : ids) ranking.logits.push_back(logits[id]);
  return ranking;
}

}  // namespace

Scores score_row(const Kernels& kernels, float* logits, int vocabulary, const LogitsRequest& request) {
  const int padded = round_up(vocabulary, kBlockColumns);
  std::fill(logits + vocabulary, logits + padded, kNever);
  Scores scores;
  if (request.top_k > 0) {
    scores.candidates = best(kernels, logits, padded, request.top_k, request.allowed);
  } else {
    scores.all_logits.assign(vocabulary, kNever);
    for (int id = 0; id < vocabulary; ++id) {
      if (logits[id] > kNever && admits(request.allowed, id)) scores.all_logits[id] = logits[id];
    }
  }
  if (request.report >= 0) {
    Ranking top = best(kernels, logits, padded, std::max(1, request.report), {});
    scores.log_sum_exp = top.ids.empty() ? kNever : kernels.log_sum_exp(logits, padded, top.logits[0]);
    if (request.report > 0) scores.report = std::move(top);
  }
  return scores;
}

}  // namespace llmsrv
