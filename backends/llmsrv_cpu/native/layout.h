// How weights, activations and KV lie in memory. It is the same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace llmsrv {

constexpr int kLanes = 16;  // the rows of a panel, the tokens of a page, and the floats of one logical vector
constexpr int kVectorBytes = 64;
constexpr int kStripRows = 2 * kLanes;
constexpr int kBlockColumns = 32;  // columns that share an activation scale
constexpr int kPageTokens = kLanes;

constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }

enum class WeightType : uint8_t { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K };

// What a group's header holds. Each entry is an array with one element per row of the panel.
enum class Scaling : uint8_t {
  None,         // floats, no header
  Block,        // 2 blocks: an f16 scale each
  BlockMin,     // 1 block: f16 scale, f16 minimum
  SuperMin,     // 8 blocks: f16 scale, f16 minimum, then a u8 factor of both for each block
  SuperHalves,  // 8 blocks: f16 scale, padding, then an i8 factor for each half block
};

// A matrix is a run of strips; a strip is a run of groups along the columns, each stored for two panels in turn.
// A panel's 16 rows are interleaved, so that each SIMD lane owns one output and no horizontal sum is needed.
//
// A quantized group is its header, then `bits` vectors per block. A lane's 4 bytes are 4 adjacent columns, and
// step s is columns 4s to 4s+3. With 8 bits, vector s is step s. Otherwise vector s/2 has the low 4 bits of step s
// in nibble s%2, and the higher bits follow in vectors 4 and 5, lowest step first. A float group is one column.
struct Form {
  int bits;
  Scaling scaling;
  int zero;  // the code that stands for 0

  [[nodiscard]] constexpr bool quantized() const { return scaling != Scaling::None; }
  [[nodiscard]] constexpr bool has_minimum() const {
    return scaling == Scaling::BlockMin || scaling == Scaling::SuperMin;
  }
  [[nodiscard]] constexpr bool is_super() const {
    return scaling == Scaling::SuperMin || scaling == Scaling::SuperHalves;
  }
  [[nodiscard]] constexpr int group_blocks() const {
    if (is_super()) return 8;
    return scaling == Scaling::Block ? 2 : 1;
  }
  [[nodiscard]] constexpr int group_columns() const { return quantized() ? group_blocks() * kBlockColumns : 1; }
  [[nodiscard]] constexpr int header_bytes() const { return (is_super() ? 5 : 1) * kVectorBytes; }
  [[nodiscard]] constexpr int block_bytes() const { return bits * kVectorBytes; }
  [[nodiscard]] constexpr int group_bytes() const {
    return quantized() ? header_bytes() + group_blocks() * block_bytes() : bits / 8 * kLanes;
  }
  [[nodiscard]] constexpr size_t strip_bytes(int columns) const {
    return size_t{2} * ceil_div(columns, group_columns()) * group_bytes();
  }
};

constexpr Form form_of(WeightType type) {
  switch (type) {
    case WeightType::F32: return {32, Scaling::None, 0};
    case WeightType::F16:
    case WeightType::BF16: return {16, Scaling::None, 0};
    case WeightType::Q8_0: return {8, Scaling::Block, 0};
    case WeightType::Q4_0: return {4, Scaling::Block, 8};
    case WeightType::Q4_1: return {4, Scaling::BlockMin, 0};
    case WeightType::Q5_0: return {5, Scaling::Block, 16};
    case WeightType::Q5_1: return {5, Scaling::BlockMin, 0};
    case WeightType::Q4_K: return {4, Scaling::SuperMin, 0};
    case WeightType::Q5_K: return {5, Scaling::SuperMin, 0};
    case WeightType::Q6_K: return {6, Scaling::SuperHalves, 32};
  }
  return {};
}

template <auto Value>
struct Constant {
  static constexpr auto value = Value;
};

// Calls visit(Constant<type>), so that a run-time type selects a template.
template <class Visit>
void with_weight_type(WeightType type, const Visit& visit) {
  switch (type) {
    case WeightType::F32: return visit(Constant<WeightType::F32>{});
    case WeightType::F16: return visit(Constant<WeightType::F16>{});
    case WeightType::BF16: return visit(Constant<WeightType::BF16>{});
    case WeightType::Q8_0: return visit(Constant<WeightType::Q8_0>{});
    case WeightType::Q4_0: return visit(Constant<WeightType::Q4_0>{});
    case WeightType::Q4_1: return visit(Constant<WeightType::Q4_1>{});
    case WeightType::Q5_0: return visit(Constant<WeightType::Q5_0>{});
    case WeightType::Q5_1: return visit(Constant<WeightType::Q5_1>{});
    case WeightType::Q4_K: return visit(Constant<WeightType::Q4_K>{});
    case WeightType::Q5_K: return visit(Constant<WeightType::Q5_K>{});
    case WeightType::Q6_K: return visit(Constant<WeightType::Q6_K>{});
  }
}

// Rows past `rows`, up to a whole strip, are zero.
struct Matrix {
  WeightType type;
  int rows;
  int columns;
  uint8_t* data;

  [[nodiscard]] constexpr int strips() const { return ceil_div(rows, kStripRows); }
  [[nodiscard]] constexpr size_t strip_bytes() const { return form_of(type).strip_bytes(columns); }
  [[nodiscard]] constexpr uint8_t* strip(int index) const { return data + index * strip_bytes(); }
};

// 32 activations of one token. Tokens are stored in tiles, as [tile][block][token of the tile].
struct QuantBlock {
  int8_t codes[kBlockColumns];
  float scale;
  float total;             // scale * the sum of the codes, for weights with a minimum
  int32_t negated_sum[3];  // of the first half, the second half and the whole, for weights with a zero code
};

enum class KvType : uint8_t { F32, F16, Q8_0 };

constexpr int kQ8BlockBytes = 2 + kBlockColumns;

// A page holds, for each layer and KV head, 16 tokens' keys and then their values. Values are rows in GGUF's
// encoding, padded to whole vectors. Keys are transposed element by element, so that each lane owns one token.
constexpr int kv_row_bytes(KvType type, int size) {
  if (type == KvType::Q8_0) return size / kBlockColumns * kQ8BlockBytes;
  return size * (type == KvType::F32 ? 4 : 2);
}

}  // namespace llmsrv
