#include "hyper_connections.h"

#include <algorithm>
#include <cmath>

namespace llmsrv {
namespace {

double scaled(const HyperConnection& how, const float* mixes, int column) {
  return double{mixes[column]} * how.scales[column] + how.bias[column];
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Divides each line of a square matrix by its sum. Lines start `apart` elements apart, and go on by `step`.
void divide_by_sums(const HyperConnection& how, int apart, int step, double* matrix) {
  for (int line = 0; line < how.streams; ++line) {
    double sum = how.epsilon;
    for (int i = 0; i < how.streams; ++i) sum += matrix[line * apart + i * step];
    for (int i = 0; i < how.streams; ++i) matrix[line * apart + i * step] /= sum;
  }
}

// Fills [source][target].
void sinkhorn(const HyperConnection& how, const float* mixes, double* matrix) {
  const int count = how.streams;
  for (int source = 0; source < count; ++source) {
    double* row = matrix + source * count;
    for (int i = 0; i < count; ++i) row[i] = scaled(how, mixes, (2 + source) * count + i);
    const double greatest = *std::max_element(row, row + count);
    double sum = 0;
    for (int i = 0; i < count; ++i) {
      row[i] = std::exp(row[i] - greatest);
      sum += row[i];
    }
    for (int i = 0; i < count; ++i) row[i] = row[i] / sum + how.epsilon;
  }
  for (int iteration = 0; iteration < how.iterations; ++iteration) {
    if (iteration > 0) divide_by_sums(how, count, 1, matrix);
    divide_by_sums(how, 1, count, matrix);
  }
}

}  // namespace

void HyperConnection::collapse(const Kernels& kernels, const float* x, const float* mixes, float* out) const {
  std::fill_n(out, width, 0.0F);
  for (int source = 0; source < streams; ++source) {
    kernels.add_scaled(x + source * width, static_cast<float>(sigmoid(scaled(*this, mixes, source)) + epsilon), width,
                       out);
  }
}

void HyperConnection::expand(const Kernels& kernels, const float* x, const float* update, const float* mixes,
                             float* out) const {
  double matrix[kMostStreams * kMostStreams];
  sinkhorn(*this, mixes, matrix);
  for (int target = 0; target < streams; ++target, out += width) {
    std::fill_n(out, width, 0.0F);
    kernels.add_scaled(update, static_cast<float>(2 * sigmoid(scaled(*this, mixes, streams + target))), width, out);
    for (int source = 0; source < streams; ++source) {
      kernels.add_scaled(x + source * width, static_cast<float>(matrix[source * streams + target]), width, out);
    }
  }
}

}  // namespace llmsrv
