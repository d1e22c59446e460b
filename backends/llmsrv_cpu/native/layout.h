// How weights and activations lie in memory. It is the same for every instruction set.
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

// clang-format off
enum class WeightType : uint8_t {
  F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, Q2_K, Q3_K, IQ4_NL, IQ4_XS, MXFP4, NVFP4,
  Widened,  // a strip of one of the following, whose blocks keep their size in the file, with 16 rows' words interleaved
  IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,
};
// clang-format on

constexpr bool is_lattice(WeightType type) { return type > WeightType::Widened; }

constexpr int lattice_points(WeightType type) {
  constexpr int kPoints[] = {2048, 2048, 256, 512, 1024, 256, 512};
  return kPoints[static_cast<int>(type) - static_cast<int>(WeightType::IQ1_S)];
}

// Where a block has a bit for each sign, which packing reorders; or 0.
constexpr int woven_signs_offset(WeightType type) {
  if (type == WeightType::IQ2_S) return 34;
  return type == WeightType::IQ3_S ? 74 : 0;
}

constexpr int kCodebookBytes = 16;
constexpr int kSuperColumns = 256;
constexpr int kSuperBlocks = kSuperColumns / kBlockColumns;

// A block as it lies in a file.
struct SourceBlock {
  int columns, bytes;
};

constexpr SourceBlock source_block(WeightType type) {
  constexpr int kBytes[] = {4,  2,   2,  34, 18, 20, 22, 24, 144, 176, 210, 84, 110,
                            18, 136, 17, 36, 0,  50, 56, 66, 74,  82,  98,  110};
  const bool short_block = type <= WeightType::Q5_1 || type == WeightType::IQ4_NL || type == WeightType::MXFP4;
  const int columns = short_block ? kBlockColumns : type == WeightType::NVFP4 ? 2 * kBlockColumns : kSuperColumns;
  return {type <= WeightType::BF16 ? 1 : columns, kBytes[static_cast<int>(type)]};
}

// The length of a row in the file, or 0 if the type cannot have that many columns.
// A row of NVFP4 is followed by a float, which is the scale of its whole tensor.
constexpr size_t source_row_bytes(WeightType type, int columns) {
  const SourceBlock block = source_block(type);
  if (columns % block.columns) return 0;
  return static_cast<size_t>(columns / block.columns) * block.bytes + (type == WeightType::NVFP4 ? sizeof(float) : 0);
}

// What a group's header holds. Each entry is an array with one element per row of the panel.
enum class Scaling : uint8_t {
  None,            // floats, no header
  Block,           // 2 blocks: an f16 scale each, or a bf16 one for Codebook::Float4
  BlockMin,        // 1 block: f16 scale, f16 minimum
  Super,           // 8 blocks: f16 scale, padding, then an i8 factor for each block
  SuperMin,        // 8 blocks: f16 scale, f16 minimum, a u8 factor for each block, then i8 factors of the minimum,
                   // with those of each two blocks side by side
  SuperHalves,     // 8 blocks: f16 scale, padding, then an i8 factor for each half block
  SuperHalvesMin,  // 8 blocks: f16 scale, f16 to subtract, then a 4-bit factor of both for each half block
  FloatHalves,     // up to 8 blocks: f32 scale, then an 8-bit float for each half block (see kByteFloatShift)
};

// An 8-bit float is signed. Shifted up by this much and added to the bits of 1.0F, it gives the bits of its value.
constexpr int kByteFloatShift = 20;
constexpr int32_t kBitsOfOne = 127 << 23;

// What a code stands for: itself, or an entry of a table. A table in the header takes the place of its padding.
enum class Codebook : uint8_t { None, NonLinear, Float4, InHeader };

// A matrix is a run of strips; a strip is a run of groups along the columns, each stored for two panels in turn.
// A panel's 16 rows are interleaved, so that each SIMD lane owns one output and no horizontal sum is needed.
//
// A quantized group is its header, then `bits` vectors per block. A lane's 4 bytes are 4 adjacent columns, and
// step s is columns 4s to 4s+3. With 8 bits, vector s is step s. With 6, three vectors have a step each, and a fourth
// in their top bits. Otherwise the first vectors have the low 4 or 2 bits of each step, and the others the higher bit,
// lowest step first. A float group is one column, or for BF16 two, which lie side by side in a lane.
struct Form {
  int bits;
  Scaling scaling;
  int zero;  // the code that stands for 0
  Codebook codebook = Codebook::None;
  int float_columns = 1;

  [[nodiscard]] constexpr bool quantized() const { return scaling != Scaling::None; }
  [[nodiscard]] constexpr bool has_minimum() const {
    return scaling == Scaling::BlockMin || scaling == Scaling::SuperMin;
  }
  [[nodiscard]] constexpr bool is_super() const { return scaling >= Scaling::Super; }
  [[nodiscard]] constexpr bool has_whole_groups() const { return is_super() && scaling != Scaling::FloatHalves; }
  [[nodiscard]] constexpr bool has_halves() const { return scaling >= Scaling::SuperHalves; }
  [[nodiscard]] constexpr int low_bits() const { return bits < 4 ? 2 : 4; }
  // How wide its unpacked codes count for a Dot: 8 is signed, and a half block must end a run of 16-bit sums.
  [[nodiscard]] constexpr int dot_bits() const {
    if (codebook == Codebook::InHeader) return 7;
    if (codebook != Codebook::None) return codebook == Codebook::NonLinear ? 8 : 5;
    return bits;
  }
  [[nodiscard]] constexpr int group_blocks() const {
    if (is_super()) return 8;
    return scaling == Scaling::Block ? 2 : 1;
  }
  [[nodiscard]] constexpr int group_columns() const {
    return quantized() ? group_blocks() * kBlockColumns : float_columns;
  }
  [[nodiscard]] constexpr int header_bytes() const {
    if (scaling == Scaling::Super) return 3 * kVectorBytes;
    return (is_super() ? 5 : 1) * kVectorBytes;
  }
  [[nodiscard]] constexpr int block_bytes() const { return bits * kVectorBytes; }
  [[nodiscard]] constexpr int group_bytes() const {
    return quantized() ? header_bytes() + group_blocks() * block_bytes() : bits / 8 * kLanes * float_columns;
  }
  [[nodiscard]] constexpr size_t strip_bytes(int columns) const {
    return size_t{2} * ceil_div(columns, group_columns()) * group_bytes();
  }
};

constexpr Form form_of(WeightType type) {
  switch (type) {
    case WeightType::F32: return {32, Scaling::None, 0};
    case WeightType::F16: return {16, Scaling::None, 0};
    case WeightType::BF16: return {16, Scaling::None, 0, Codebook::None, 2};
    case WeightType::Q8_0: return {8, Scaling::Block, 0};
    case WeightType::Q4_0: return {4, Scaling::Block, 8};
    case WeightType::Q4_1: return {4, Scaling::BlockMin, 0};
    case WeightType::Q5_0: return {5, Scaling::Block, 16};
    case WeightType::Q5_1: return {5, Scaling::BlockMin, 0};
    case WeightType::Q4_K: return {4, Scaling::SuperMin, 0};
    case WeightType::Q5_K: return {5, Scaling::SuperMin, 0};
    case WeightType::Q6_K: return {6, Scaling::SuperHalves, 32};
    case WeightType::Q2_K: return {2, Scaling::SuperHalvesMin, 0};
    case WeightType::Q3_K: return {3, Scaling::SuperHalves, 4};
    case WeightType::IQ4_NL: return {4, Scaling::Block, 0, Codebook::NonLinear};
    case WeightType::IQ4_XS: return {4, Scaling::Super, 0, Codebook::NonLinear};
    case WeightType::MXFP4: return {4, Scaling::Block, 12, Codebook::Float4};
    case WeightType::NVFP4: return {4, Scaling::FloatHalves, 12, Codebook::Float4};
    default: return {4, Scaling::SuperHalves, 64, Codebook::InHeader};
  }
}

// The form in which a matmul takes its activations.
enum class InputForm : uint8_t { Floats, Blocks, Groups };

constexpr InputForm input_form(WeightType type) {
  if (type <= WeightType::BF16) return InputForm::Floats;
  return type >= WeightType::Q4_K && type <= WeightType::Q3_K ? InputForm::Groups : InputForm::Blocks;
}

template <auto Value>
struct Constant {
  static constexpr auto value = Value;
};

// Calls visit(Constant<type>), so that a run-time type, from First to Last, selects a template.
template <WeightType First = WeightType::F32, WeightType Last = WeightType::Widened, class Visit>
void with_weight_type(WeightType type, const Visit& visit) {
  if (type == First) return visit(Constant<First>{});
  if constexpr (First < Last) with_weight_type<static_cast<WeightType>(static_cast<int>(First) + 1), Last>(type, visit);
}

// Rows past `rows`, up to a whole strip, are zero.
struct Matrix {
  WeightType type;
  int rows;
  int columns;
  uint8_t* data;
  const uint8_t* lattice = nullptr;  // of the types that have one: see lattice.h
  bool paged = false;                // it may be on disk, so ask for it before reading it
  bool as_stored = false;            // `data` has the file's rows, and only `packed_strip` may read it
  float factor = 1;                  // of all those rows, if they are NVFP4

  [[nodiscard]] constexpr int strips() const { return ceil_div(rows, kStripRows); }
  [[nodiscard]] constexpr size_t strip_bytes() const {
    return is_lattice(type) ? kStripRows * source_row_bytes(type, columns) : form_of(type).strip_bytes(columns);
  }
  [[nodiscard]] constexpr uint8_t* strip(int index) const { return data + index * strip_bytes(); }
};

// 32 activations of one token. Tokens are stored in tiles, as [tile][block][token of the tile].
struct QuantBlock {
  int8_t codes[kBlockColumns];
  float scale;
  float total;             // scale * the sum of the codes, for weights with a minimum
  int32_t negated_sum[3];  // of the first half, the second half and the whole, for weights with a zero code
};

constexpr int kMostGroupShift = 4;
constexpr int kMostHalfMagnitude = 1023;
constexpr int kGroupZero = 32;  // the zero code of each K-quant that has one, once it is unpacked

// 256 activations of one token, for K-quants: value = scale * (code << its block's shift). With one scale, a group is
// summed in integers. With the shifts, an outlier costs the other blocks up to four bits less than it would.
// The magnitudes of a half block's codes sum to at most kMostHalfMagnitude, so its dot product fits 16 bits.
struct alignas(kVectorBytes) QuantGroup {
  int8_t codes[kSuperColumns];
  int32_t shifts[kSuperBlocks];  // as ShortDot takes them
  uint8_t places[kSuperBlocks];  // 8 * shift, since an address can multiply by 8 but not by a vector's 64
  int16_t sums[kSuperBlocks];    // of the shifted codes, for weights with a minimum
  float scale;
  alignas(kVectorBytes) int32_t initials[2 * kSuperBlocks];  // where each half block starts, for weights with a zero
  int16_t half_sums[2 * kSuperBlocks];
};

enum class Activation : uint8_t { Silu, Gelu, GeluTanh, Sigmoid, ClampedSwiglu, Softplus, Relu2, Identity };

}  // namespace llmsrv
