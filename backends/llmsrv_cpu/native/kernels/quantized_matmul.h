// Chooses the kernel for quantized weights. Every choice gives the same bits.
#pragma once

#include "block_matmul.h"
#include "group_matmul.h"
#include "group_quantize.h"

namespace llmsrv {
namespace {

// Fewer tokens do not pay for unpacking the weights into memory. With 512 bits, reading them back is dear.
constexpr int least_unpacked_tokens([[maybe_unused]] InputForm form) {
  if (kMostPackedTokens == 1) return 2;
#ifdef LLMSRV_MATRIX_DOTS
  return kQuantTileTokens;
#else
  if (kRegs == 1) return form == InputForm::Groups ? 36 : 48;
  return form == InputForm::Groups ? 7 : 16;
#endif
}

inline int unpacked_matmul(const Matrix& matrix, int strip, const MatmulInput& input, float* out) {
  if (input.tokens < least_unpacked_tokens(input_form(matrix.type))) return 0;
  MatmulInput taken = input;
  with_weight_type<WeightType::Q8_0>(matrix.type, [&](auto type) {
    constexpr WeightType kType = decltype(type)::value;
    if constexpr (input_form(kType) == InputForm::Groups) {
      unpacked_group_matmul<kType>(matrix.strip(strip), matrix.columns, taken, out);
    } else {
      taken.tokens -= taken.tokens % kQuantTileTokens;
      unpacked_block_matmul<kType>(matrix.strip(strip), matrix.columns, taken, out);
    }
  });
  return taken.tokens;
}

#ifndef LLMSRV_MATRIX_DOTS  // whose table has no other use for the instruction

inline void packed_matmul(const Matrix& matrix, int strip, const MatmulInput& input, const uint8_t* next, float* out) {
  with_weight_type<WeightType::Q8_0>(matrix.type, [&](auto type) {
    constexpr WeightType kType = decltype(type)::value;
    if constexpr (input_form(kType) == InputForm::Groups) {
      packed_group_matmul<kType>(matrix.strip(strip), matrix.columns, input, out);
    } else {
      packed_block_matmul<kType>(matrix.strip(strip), matrix.columns, input, next, out);
    }
  });
}

#endif

}  // namespace
}  // namespace llmsrv
