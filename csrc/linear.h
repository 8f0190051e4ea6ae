// Norms and products of whole matrices, shared out over the pool.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "matrix.h"

namespace leadout {

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct Norm {
  // An empty weight is no norm at all.
  std::vector<float> weight;
  float epsilon = 0;

  void apply(const Runtime& runtime, const float* row, int width, float* out) const;
};

// out = scale * matrix * rows, or out += that. Rows of `out` are `padded_outputs()` apart.
struct Projection {
  const Matrix* matrix;
  float* out;
  float scale = 1;
  bool accumulate = false;
};

// Applies the norm and then several matrices to the same rows, in one parallel phase.
void project(Runtime& runtime, const float* rows, int count, const Norm& norm,
             std::span<const Projection> projections);

// Cuts a phase's weights into tasks. The first are long, because memory streams best that way, and
// they shrink with what is left, so that the threads end together.
class TaskSizes {
 public:
  TaskSizes(const Runtime& runtime, size_t total_bytes)
      : threads_(runtime.pool.threads()), bytes_left_(total_bytes) {}

  // How many outputs the next task takes, of which each has `output_bytes` of weights.
  int next(int columns_left, size_t output_bytes);

 private:
  int threads_;
  size_t bytes_left_;
};

// Calls task(row, thread) for each row, in runs that are worth a hand-over to another thread.
template <class Task>
void for_rows(Runtime& runtime, int rows, const Task& task) {
  constexpr int kRun = 4;
  runtime.pool.run(divide_up(rows, kRun), [&](int run, int thread) {
    for (int row = run * kRun; row < rows && row < (run + 1) * kRun; ++row) task(row, thread);
  });
}

}  // namespace leadout
