// Hashed n-gram embeddings. Their table may be larger than memory, so it stays in its file and only the rows that a
// step needs are decoded.
#pragma once

#include "stage.h"
#include "state_pool.h"

namespace llmsrv {

constexpr int kMostNgramTokens = 1 << 24;  // a state holds them as floats

struct NgramTable {
  WeightType type;
  int columns;
  std::vector<uint8_t> lattice;
  std::vector<std::span<const uint8_t>> parts;  // its rows as in GGUF, which must outlive the stage
};

struct NgramHash {
  std::vector<uint64_t> multipliers;
  std::vector<uint64_t> sizes, offsets;  // of each head
  int boundary;
};

class NgramStage final : public Stage {
 public:
  NgramStage(NgramTable table, NgramHash hash, const Buffer& out, const StatePool& pool, int layer);
  void run(const StepContext& step) override;

 private:
  [[nodiscard]] const uint8_t* stored_row(uint64_t index) const;
  void advance(int token, float* state);
  void decode(const Kernels& kernels, const uint8_t* row, uint8_t* room, float* out) const;

  NgramTable table_;
  Matrix form_;                          // of one packed row, without its data
  std::vector<uint64_t> first_rows_{0};  // of each part, and then the end
  NgramHash hash_;
  const Buffer& out_;
  const StatePool& pool_;
  int layer_;
  size_t row_bytes_;
  std::vector<const uint8_t*> rows_;  // of the step, for each token and head
  Region scratch_;
};

// Gives the signed square root of each head's scaled dot product.
void write_rooted_dots(const float* a, const float* b, int heads, int size, float* out);

}  // namespace llmsrv
