#include "experts.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "pack.h"

namespace llmsrv {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();
constexpr double kLeastRoutedWeight = 1e-20;  // as in ops.py

double weight_of(Gating gating, double score) {
  if (gating == Gating::Sigmoid) return 1 / (1 + std::exp(-score));
  return std::sqrt(std::max(score, 0.0) + std::log1p(std::exp(-std::abs(score))));
}

bool takes_blocks(const Affine& affine) { return input_form(affine.matrix->type) == InputForm::Blocks; }

bool any_input_in_blocks(const std::vector<Expert>& experts) {
  return std::ranges::any_of(
      experts, [](const Expert& each) { return takes_blocks(each.gate.value_or(each.up)) || takes_blocks(each.up); });
}

// Gives -inf to the experts of each group that is not among the best, by the sum of its two best.
void keep_best_groups(std::span<float> ranks, int groups, int used_groups) {
  const size_t size = ranks.size() / groups;
  std::vector<float> sums(groups);
  for (int group = 0; group < groups; ++group) {
    float first = kLowest;
    float second = kLowest;
    for (const float rank : ranks.subspan(group * size, size)) {
      second = std::max(second, std::min(first, rank));
      first = std::max(first, rank);
    }
    sums[group] = first + second;
  }
  for (int group = 0; group < groups; ++group) {
    int better = 0;
    for (int other = 0; other < groups; ++other) {
      if (sums[other] > sums[group] || (sums[other] == sums[group] && other < group)) ++better;
    }
    if (better >= used_groups) std::ranges::fill(ranks.subspan(group * size, size), kLowest);
  }
}

}  // namespace

Buffer& ExpertScratch::buffer(const Kernels& kernels, Role role, int width, bool quantized) {
  for (auto& [own, buffer] : buffers_) {
    if (own == role && buffer.width() == width && buffer.quantized() == quantized) return buffer;
  }
  return buffers_.emplace_back(role, Buffer(kernels, width, quantized, false)).second;
}

ExpertStage::ExpertStage(const Kernels& kernels, const Buffer& x, const Buffer& scores,
                         const std::vector<Expert>& experts, Routing routing, ExpertScratch& scratch)
    : x_(x),
      scores_(scores),
      routing_(routing),
      inputs_(scratch.buffer(kernels, ExpertScratch::Role::Inputs, x.width(), any_input_in_blocks(experts))),
      hidden_(scratch.buffer(kernels, ExpertScratch::Role::Hidden, experts.at(0).up.matrix->rows,
                             std::ranges::any_of(experts, takes_blocks, &Expert::down))),
      results_(scratch.buffer(kernels, ExpertScratch::Role::Results, x.width(), false)),
      reads_floats_(std::ranges::any_of(experts, [](const Expert& each) {
        return (each.gate && !takes_blocks(*each.gate)) || !takes_blocks(each.up);
      })) {
  require(std::ssize(experts) == scores.width() && routing.used > 0 && routing.used <= scores.width(),
          "the scores do not fit the experts");
  require(routing.groups > 0 && scores.width() % routing.groups == 0, "the groups do not fit the experts");
  require(!routing.chosen || routing.chosen->width() == routing.used, "the chosen experts do not fit the routing");
  for (const Expert& expert : experts) {
    ups_.push_back({expert.up, expert.gate, nullptr, &hidden_, !takes_blocks(expert.down), routing.function});
    ups_.back().activated = !expert.gate;
    ups_.back().limit = routing.limit;
    downs_.push_back({expert.down, {}, nullptr, &results_, true});
    ups_.back().check(inputs_);
    downs_.back().check(hidden_);
    paged_ |= expert.down.matrix->paged;
  }
}

void ExpertStage::find_best(std::span<const float> ranks, std::span<Choice> best) {
  const int used = static_cast<int>(best.size());
  for (int expert = 0; expert < std::ssize(ranks); ++expert) {
    int at = std::min(expert, used);
    for (; at > 0 && ranks[expert] > ranks[best[at - 1].expert]; --at) {
      if (at < used) best[at] = best[at - 1];
    }
    if (at < used) best[at].expert = expert;
  }
}

void ExpertStage::choose_without_softmax(int row, std::span<Choice> best) const {
  const auto weight = [&](int expert) { return weight_of(routing_.gating, scores_.row(row)[expert]); };
  if (routing_.chosen) {
    const float* number = routing_.chosen->row(row);
    for (Choice& choice : best) {
      choice.expert = *number >= 0 && *number < static_cast<float>(scores_.width()) ? static_cast<int>(*number) : 0;
      ++number;
    }
  } else {
    std::vector<float> ranks(scores_.width());
    for (int expert = 0; expert < scores_.width(); ++expert) {
      ranks[expert] = static_cast<float>(weight(expert)) + (routing_.bias ? routing_.bias[expert] : 0);
    }
    if (routing_.groups > 1) keep_best_groups(ranks, routing_.groups, routing_.used_groups);
    find_best(ranks, best);
  }
  double total = kLeastRoutedWeight;
  for (const Choice& choice : best) total += weight(choice.expert);
  for (Choice& choice : best) {
    const double gain = routing_.gains ? routing_.gains[choice.expert] : 1;
    choice.share = static_cast<float>(weight(choice.expert) / (routing_.renormalized ? total : 1) * gain);
  }
}

void ExpertStage::choose(int row) {
  const float* scores = scores_.row(row);
  Choice* best = &choices_[static_cast<size_t>(row) * routing_.used];
  if (routing_.gating != Gating::Softmax) return choose_without_softmax(row, std::span(best, routing_.used));
  find_best(std::span(scores, scores_.width()), std::span(best, routing_.used));
  const auto weight = [&](int expert) { return std::exp(double{scores[expert]} - scores[best->expert]); };
  double total = 0;
  for (int at = 0; at < (routing_.renormalized ? routing_.used : scores_.width()); ++at) {
    total += weight(routing_.renormalized ? best[at].expert : at);
  }
  for (Choice& choice : std::span(best, routing_.used)) {
    const double gain = routing_.gains ? routing_.gains[choice.expert] : 1;
    choice.share = static_cast<float>(weight(choice.expert) / total * gain);
  }
}

std::vector<ExpertStage::Piece> ExpertStage::sort_by_expert(const Kernels& kernels) {
  std::vector<int> next(ups_.size());
  for (const Choice& choice : choices_) ++next[choice.expert];
  std::vector<Piece> pieces;
  int end = 0;
  for (int expert = 0; expert < std::ssize(next); ++expert) {
    const int rows = std::exchange(next[expert], end);
    if (rows == 0) continue;
    const int chunk = chunk_rows(kernels, rows);
    for (int done = 0; done < rows; done += chunk) pieces.push_back({expert, end + done, std::min(chunk, rows - done)});
    end += round_up(rows, kernels.tile_tokens);  // a matmul starts at a tile
  }
  for (Choice& choice : choices_) choice.place = next[choice.expert]++;
  for (Buffer* buffer : {&inputs_, &hidden_, &results_}) buffer->reserve(end);
  return pieces;
}

void ExpertStage::project(const StepContext& step, std::span<const Piece> pieces, const Buffer& input,
                          const std::vector<Projection>& projections) {
  if (pieces.empty()) return;
  std::vector<int> grouped;
  for (const Piece& piece : pieces) {
    for (int row = 0; row < piece.rows && projections[piece.expert].reads(InputForm::Groups); ++row)
      grouped.push_back(piece.first + row);
  }
  if (!grouped.empty()) step.grouped.resize(input.width(), grouped.back() + 1);
  quantize_groups(step, input, static_cast<int>(grouped.size()), [&](int index) { return grouped[index]; });
  const int strips = projections[0].linear.matrix->strips();
  const int most_rows = std::ranges::max(pieces, {}, &Piece::rows).rows;
  step.tuner.run(most_rows, pieces.size() * projections[0].weight_bytes(), [&](const Leads& leads) {
    step.threads.run(static_cast<int>(pieces.size()) * strips, [&](int task, int /*thread*/) {
      const Piece& piece = pieces[task / strips];
      MatmulInput rows = step.grouped.input(input, piece.first, piece.rows);
      rows.leads = &leads;
      projections[piece.expert].run_strip(step.kernels, task % strips, piece.first, rows);
    });
  });
}

void ExpertStage::request(const StepContext& step, std::span<const Piece> pieces) const {
  step.threads.run(static_cast<int>(pieces.size()), [&](int task, int /*thread*/) {
    const int expert = pieces[task].expert;
    if (task > 0 && pieces[task - 1].expert == expert) return;
    const std::optional<Affine>& gate = ups_[expert].gate;
    for (const Matrix* matrix :
         {gate ? gate->matrix : nullptr, ups_[expert].linear.matrix, downs_[expert].linear.matrix}) {
      if (matrix && matrix->paged) request_pages(matrix->data, held_bytes(*matrix));
    }
  });
}

void ExpertStage::request_first(const StepContext& step, size_t bytes) const {
  std::vector<Piece> first(std::min(ups_.size(), bytes / (3 * held_bytes(*downs_[0].linear.matrix))));
  for (int expert = 0; expert < std::ssize(first); ++expert) first[expert].expert = expert;
  request(step, first);
}

// The disk reads one group of experts while the threads compute the one before. A whole layer's might not fit in RAM.
void ExpertStage::run_paged(const StepContext& step, std::span<const Piece> pieces) const {
  constexpr size_t kGroupBytes = size_t{32} << 20;
  const size_t size = std::max<size_t>(1, kGroupBytes / (3 * held_bytes(*downs_[0].linear.matrix)));
  const auto group = [&](size_t first) { return pieces.subspan(first, std::min(size, pieces.size() - first)); };
  request(step, group(0));
  for (size_t first = 0; first < pieces.size(); first += size) {
    if (first + size < pieces.size()) {
      request(step, group(first + size));
    } else if (next_ && step.rows(next_->x_.selected()) * routing_.used >= 4 * std::ssize(next_->ups_)) {
      next_->request_first(step, 2 * kGroupBytes);  // so many tokens will want nearly all, and attention comes first
    }
    project(step, group(first), inputs_, ups_);
    project(step, group(first), hidden_, downs_);
  }
}

void ExpertStage::run(const StepContext& step) {
  const int rows = step.rows(x_.selected());
  choices_.resize(static_cast<size_t>(rows) * routing_.used);
  step.threads.run(rows, [&](int row, int /*thread*/) { choose(row); });
  const std::vector<Piece> pieces = sort_by_expert(step.kernels);
  step.threads.run(rows, [&](int row, int /*thread*/) {
    for (const Choice& choice : std::span(choices_).subspan(static_cast<size_t>(row) * routing_.used, routing_.used)) {
      if (reads_floats_) std::copy_n(x_.row(row), x_.stride(), inputs_.row(choice.place));
      inputs_.quantize(choice.place, 0, x_.row(row), x_.stride());
    }
  });
  if (paged_) return run_paged(step, pieces);
  project(step, pieces, inputs_, ups_);
  project(step, pieces, hidden_, downs_);
}

// The chosen experts are shared out in the order of their numbers, so this is where each is likeliest to be read.
void ExpertStage::place_weights(NodeMover& mover) const {
  for (size_t expert = 0; expert < ups_.size(); ++expert) {
    const auto thread = static_cast<int>(expert * mover.threads() / ups_.size());
    for (const Projection* each : {&ups_[expert], &downs_[expert]})
      each->place_strips(mover, 0, each->linear.matrix->strips(), thread);
  }
}

void ExpertStage::combine(int row, float* out) const {
  const int width = results_.width();
  std::fill_n(out, width, 0.0F);
  for (const Choice& choice : std::span(choices_).subspan(static_cast<size_t>(row) * routing_.used, routing_.used)) {
    const float* result = results_.row(choice.place);
    const float share = choice.share;
    for (int column = 0; column < width; ++column) out[column] += share * result[column];
  }
}

}  // namespace llmsrv
