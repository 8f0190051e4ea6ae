#include "linear.h"

#include <algorithm>
#include <cstring>

namespace leadout {

void Norm::apply(const Runtime& runtime, const float* row, int width, float* out) const {
  if (!weight.empty()) return runtime.kernels.normalize(row, weight.data(), epsilon, width, out);
  if (out != row) std::memcpy(out, row, width * sizeof(float));
}

int TaskSizes::next(int columns_left, size_t output_bytes) {
  // A task's weights stay in the core's own cache while all the tiles pass over them.
  constexpr size_t kMostBytes = 256 << 10;
  const size_t bytes = std::min(bytes_left_ / (2 * threads_), kMostBytes);
  const int steps = int(std::max<size_t>(bytes / output_bytes / kColumnStep, 1));
  const int columns = std::min(steps * kColumnStep, columns_left);
  bytes_left_ -= columns * output_bytes;
  return columns;
}

void project(Runtime& runtime, const float* rows, int count, const Norm& norm,
             std::span<const Projection> projections) {
  const int width = projections[0].matrix->inputs;
  float* normed = runtime.workspace.take<float>(size_t(runtime.pool.threads()) * width);
  Operand operands[kFormats];
  size_t total_bytes = 0;
  for (const Projection& projection : projections) {
    const Matrix& matrix = *projection.matrix;
    total_bytes += matrix.padded_outputs() * matrix.output_bytes;
    Operand& operand = operands[int(matrix.format)];
    if (operand) continue;
    operand = Operand(runtime, matrix.format, count, width);
    runtime.pool.run(operand.tiles(), [&](int tile, int thread) {
      float* row = normed + size_t(thread) * width;
      for (int offset = 0; offset < operand.height(tile); ++offset) {
        norm.apply(runtime, rows + size_t(operand.first_row(tile) + offset) * width, width, row);
        operand.encode(tile, offset, row, 0, width);
      }
    });
  }

  struct Task {
    const Projection* projection;
    int column, columns;
  };
  size_t most_tasks = 0;
  for (const Projection& projection : projections) {
    most_tasks += projection.matrix->padded_outputs() / kColumnStep;
  }
  Task* tasks = runtime.workspace.take<Task>(most_tasks);
  int task_count = 0;
  TaskSizes sizes(runtime, total_bytes);
  for (const Projection& projection : projections) {
    const int outputs = projection.matrix->padded_outputs();
    for (int column = 0, columns; column < outputs; column += columns) {
      columns = sizes.next(outputs - column, projection.matrix->output_bytes);
      tasks[task_count++] = {&projection, column, columns};
    }
  }

  runtime.pool.run(task_count, [&](int index, int) {
    const auto [projection, column, columns] = tasks[index];
    const Matrix& matrix = *projection->matrix;
    const Operand& operand = operands[int(matrix.format)];
    Product product;
    product.accumulate = projection->accumulate;
    product.next = matrix.from(column);
    for (int tile = 0; tile < operand.tiles(); ++tile) {
      const size_t first_row = operand.first_row(tile);
      for (int offset = 0, height = operand.height(tile); offset < height; ++offset) {
        product.out[offset] =
            projection->out + (first_row + offset) * matrix.padded_outputs() + column;
        product.scales[offset] = projection->scale * matrix.scale;
      }
      operand.multiply(tile, matrix, column, columns, product);
    }
  });
}

}  // namespace leadout
