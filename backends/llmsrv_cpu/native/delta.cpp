#include "delta.h"

#include <algorithm>
#include <cmath>

namespace llmsrv {
namespace {

constexpr int kRunTokens = 16;  // their queries and keys fit the first-level cache beside a block of the state

}  // namespace

DeltaStage::DeltaStage(const Buffer& x, const Buffer& alpha, const Buffer& beta, const Buffer& out,
                       const StatePool& pool, int layer, DeltaWeights weights)
    : x_(x),
      alpha_(alpha),
      beta_(beta),
      out_(out),
      pool_(pool),
      layer_(layer),
      shape_(pool.delta_shape(layer)),
      weights_(weights),
      group_(shape_.value_heads / shape_.key_heads),
      key_gains_(shape_.key_size, 1 / std::sqrt(static_cast<float>(shape_.key_size))),
      query_gains_(shape_.key_size, 1 / static_cast<float>(shape_.key_size)) {
  require(x.width() == shape_.channels() && alpha.width() == shape_.value_heads && beta.width() == shape_.value_heads &&
              out.width() == shape_.value_heads * shape_.value_size,
          "the inputs do not fit the recurrent state");
}

int DeltaStage::value_head(int key_head, int member) const {
  return weights_.tiled ? key_head + member * shape_.key_heads : key_head * group_ + member;
}

template <class Visit>
void DeltaStage::for_own_state(int key_head, const Visit& visit) const {
  const int keys = shape_.key_heads * shape_.key_size;
  for (size_t row = 0; row < shape_.recent_floats(); row += shape_.channels()) {
    visit(row + key_head * shape_.key_size, shape_.key_size);
    visit(row + keys + key_head * shape_.key_size, shape_.key_size);
    for (int member = 0; member < group_; ++member) {
      visit(row + 2 * keys + value_head(key_head, member) * shape_.value_size, shape_.value_size);
    }
  }
  for (int member = 0; member < group_; ++member) {
    visit(shape_.recent_floats() + value_head(key_head, member) * shape_.head_floats(), shape_.head_floats());
  }
}

// Fills [tokens][size], and leaves the last inputs in the state.
void DeltaStage::convolve(const Kernels& kernels, const Run& run, int channel, int size, float* out) const {
  const int held = shape_.taps - 1;
  const auto input = [&](int index) -> float* {
    return (index < held ? run.state + index * shape_.channels() : x_.row(run.row + index - held)) + channel;
  };
  const float* inputs[kMostTaps];
  const float* weights[kMostTaps];
  for (int tap = 0; tap <= held; ++tap) weights[tap] = weights_.taps + tap * shape_.channels() + channel;
  for (int token = 0; token < run.tokens; ++token) {
    for (int tap = 0; tap <= held; ++tap) inputs[tap] = input(token + tap);
    kernels.convolve(inputs, weights, shape_.taps, size, out + token * size);
  }
  for (int index = 0; index < held; ++index) std::copy_n(input(index + run.tokens), size, input(index));
}

void DeltaStage::scan(const Kernels& kernels, const Run& run) const {
  alignas(kVectorBytes) float queries[kRunTokens * kMostStateHead];
  alignas(kVectorBytes) float keys[kRunTokens * kMostStateHead];
  alignas(kVectorBytes) float values[kRunTokens * kMostStateHead];
  const int size = shape_.key_size;
  convolve(kernels, run, run.key_head * size, size, queries);
  convolve(kernels, run, (shape_.key_heads + run.key_head) * size, size, keys);
  const float epsilon = weights_.epsilon / static_cast<float>(size);
  for (int at = 0; at < run.tokens * size; at += size) {
    kernels.rms_norm(queries + at, query_gains_.data(), size, epsilon, queries + at);
    kernels.rms_norm(keys + at, key_gains_.data(), size, epsilon, keys + at);
  }
  for (int member = 0; member < group_; ++member) {
    const int head = value_head(run.key_head, member);
    convolve(kernels, run, 2 * shape_.key_heads * size + head * shape_.value_size, shape_.value_size, values);
    DeltaToken tokens[kRunTokens];
    for (int t = 0; t < run.tokens; ++t) {
      const double alpha = double{alpha_.row(run.row + t)[head]} + weights_.alpha_bias[head];
      const double softplus = std::max(alpha, 0.0) + std::log1p(std::exp(-std::abs(alpha)));
      const double decay = std::exp(weights_.rates[head] * softplus);
      tokens[t] = {queries + t * size,
                   keys + t * size,
                   values + t * shape_.value_size,
                   decay < 1e-20 ? 0 : static_cast<float>(decay),  // or the state fills with slow subnormal numbers
                   static_cast<float>(1 / (1 + std::exp(-double{beta_.row(run.row + t)[head]}))),
                   out_.row(run.row + t) + head * shape_.value_size};
    }
    float* block = run.state + shape_.recent_floats() + head * shape_.head_floats();
    for (int column = 0; column < shape_.value_size; column += kStateColumns, block += size * kStateColumns) {
      for (DeltaToken& token : std::span(tokens, run.tokens)) {
        kernels.delta_rule(token, size, block);
        token.value += kStateColumns;
        token.out += kStateColumns;
      }
    }
  }
}

void DeltaStage::run_span(const Kernels& kernels, const Span& span, int row, int key_head) const {
  float* state = pool_.at(span.state, layer_);
  if (span.position == 0)
    for_own_state(key_head, [&](size_t at, size_t count) { std::fill_n(state + at, count, 0.0F); });
  auto save = span.saves.begin();
  for (int done = 0; done < span.length;) {
    const bool saving = save != span.saves.end() && save->first - done <= kRunTokens;
    const int tokens = saving ? save->first - done : std::min(kRunTokens, span.length - done);
    scan(kernels, {row + done, tokens, key_head, state});
    done += tokens;
    if (!saving) continue;
    float* copy = pool_.at((save++)->second, layer_);
    for_own_state(key_head, [&](size_t at, size_t count) { std::copy_n(state + at, count, copy + at); });
  }
}

void DeltaStage::run(const StepContext& step) {
  const std::vector<Span>& spans = step.batch.spans;
  std::vector<int> rows{0};
  for (const Span& span : spans) rows.push_back(rows.back() + span.length);
  const int count = static_cast<int>(spans.size());
  step.threads.run(count * shape_.key_heads, [&](int task, int /*thread*/) {
    run_span(step.kernels, spans[task % count], rows[task % count], task / count);
  });
}

}  // namespace llmsrv
