#include "lattice.h"

#include <algorithm>

#include "memory.h"

namespace llmsrv {
namespace {

using enum WeightType;

// A strip, as a matrix that lasts until this thread's next call.
Matrix widen(const Kernels& kernels, const Matrix& matrix, int strip) {
  thread_local Region scratch;
  scratch.reserve(form_of(Widened).strip_bytes(matrix.columns));
  kernels.widen_lattice(matrix, strip, scratch.data());
  return {Widened, kStripRows, matrix.columns, scratch.data()};
}

// Whole codes and factors leave a power of two over.
void finish(WeightType type, int count, float* values) {
  if (type == IQ3_S) return;
  std::transform(values, values + count, values,
                 [unit = type == IQ3_XXS ? 0.25F : 0.125F](float x) { return x * unit; });
}

}  // namespace

size_t lattice_bytes(WeightType type) {
  return is_lattice(type) ? kCodebookBytes + sizeof(uint32_t) * lattice_points(type) : 0;
}

void lattice_matmul(const Kernels& kernels, const Matrix& matrix, int strip, const MatmulInput& input, float* out) {
  if (input.tokens == 1) {
    kernels.stream_lattice(matrix, strip, input.blocks, out);
  } else {
    const Matrix widened = widen(kernels, matrix, strip);
    MatmulInput cached = input;  // so there is nothing to prefetch
    cached.leads = &kNoLeads;
    kernels.matmul(widened, 0, cached, widened.data, out);
  }
  finish(matrix.type, input.tokens * kStripRows, out);
}

void lattice_row(const Kernels& kernels, const Matrix& matrix, int row, float* out) {
  kernels.matrix_row(widen(kernels, matrix, row / kStripRows), row % kStripRows, out);
  finish(matrix.type, matrix.columns, out);
}

}  // namespace llmsrv
