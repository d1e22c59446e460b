// The IQ1, IQ2 and IQ3 types, whose codes name points of a lattice. They stay compressed: a strip is widened to 4 bits
// each time that it is used, exactly, and then goes through the usual kernels.
#pragma once

#include "kernels.h"

namespace llmsrv {

// Of `Matrix::lattice`, which has the values of the 16 codes, plus 64, and then each point as a word of the 4-bit form.
// A code's top bit is its sign. IQ2 has at most four magnitudes.
size_t lattice_bytes(WeightType type);

void lattice_matmul(const Kernels& kernels, const Matrix& matrix, int strip, const MatmulInput& input, float* out);
void lattice_row(const Kernels& kernels, const Matrix& matrix, int row, float* out);

}  // namespace llmsrv
