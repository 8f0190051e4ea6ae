#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace leadout {

Matrix::Matrix(const Runtime& runtime, Format format, int outputs, int inputs, float scale)
    : format(format), outputs(outputs), inputs(inputs), scale(scale) {
  const FormatKernels& kernels = runtime.kernels_for(format);
  require(
      outputs > 0 && inputs > 0 && inputs % kColumnStep == 0 && inputs % kernels.block_values == 0,
      "a matrix's inputs must be whole blocks, and a multiple of 32");
  output_bytes = size_t(inputs / kernels.block_values) * (kernels.code_bytes + kernels.scale_bytes);
}

Matrix::Matrix(Runtime& runtime, Format format, int outputs, int inputs, const uint8_t* codes,
               const uint8_t* scales, float scale, std::span<uint8_t> place)
    : Matrix(runtime, format, outputs, inputs, scale) {
  const FormatKernels& kernels = runtime.kernels_for(format);
  const int panel = runtime.kernels.panel_outputs, blocks = inputs / kernels.block_values;
  if (!place.empty()) {
    require(bytes() <= place.size(), "the matrix does not fit its place");
    data = borrowed(place.data());
    // Packing leaves the rows that pad the last panels as it finds them.
    const size_t whole = outputs / kColumnStep * kColumnStep * output_bytes;
    std::memset(data.get() + whole, 0, bytes() - whole);
  } else {
    data = runtime.weights.take(bytes());
  }
  runtime.pool.run(divide_up(outputs, kColumnStep), [&](int step, int) {
    const int end = std::min((step + 1) * kColumnStep, outputs);
    for (int row = step * kColumnStep; row < end; row += panel) {
      const size_t first_block = size_t(row) * blocks;
      kernels.pack(codes + first_block * kernels.code_bytes,
                   scales + first_block * kernels.scale_bytes, std::min(panel, end - row), blocks,
                   data.get() + row * output_bytes);
    }
  });
}

void Matrix::unpack(const Runtime& runtime, int output, float factor, float* out) const {
  const FormatKernels& kernels = runtime.kernels_for(format);
  const int within = output % runtime.kernels.panel_outputs;
  kernels.unpack(data.get() + (output - within) * output_bytes, runtime.codebooks[int(format)],
                 within, inputs / kernels.block_values, scale * factor, out);
}

Operand::Operand(Runtime& runtime, Format format, int rows, int width)
    : kernels_(&runtime.kernels_for(format)),
      codebook_(&runtime.codebooks[int(format)]),
      panel_outputs_(runtime.kernels.panel_outputs),
      rows_(rows),
      steps_(width / kernels_->step_values),
      tiles_(divide_up(rows, kernels_->tile_rows)) {
  data_ = runtime.workspace.take<uint8_t>(size_t(rows) * steps_ * kernels_->step_bytes);
}

Operand Operand::untiled(Runtime& runtime, Format format, int rows, int width) {
  Operand operand(runtime, format, rows, width);
  operand.tiles_ = rows;
  return operand;
}

void Operand::encode(int tile, int offset, const float* values, int column, int count) const {
  const size_t stride = size_t(height(tile)) * kernels_->step_bytes;
  uint8_t* out = tile_data(tile) + column / kernels_->step_values * stride;
  kernels_->encode(values, count / kernels_->step_values, out + offset * kernels_->step_bytes,
                   stride);
}

void Operand::copy_row(int tile, int offset, const Operand& untiled, int row) const {
  const int bytes = kernels_->step_bytes, steps = steps_;
  const size_t stride = size_t(height(tile)) * bytes;
  const uint8_t* from = untiled.tile_data(row);
  uint8_t* to = tile_data(tile) + offset * bytes;
  for (int step = 0; step < steps; ++step, from += bytes, to += stride) {
    // Steps are 24 bytes or more; copies of a constant size compile to plain moves.
    for (int i = 0; i + 16 < bytes; i += 16) std::memcpy(to + i, from + i, 16);
    std::memcpy(to + bytes - 16, from + bytes - 16, 16);
  }
}

void Operand::multiply(int tile, const Matrix& matrix, int column, int count,
                       Product& product) const {
  product.weights = matrix.from(column);
  product.codebook = codebook_;
  product.panels = count / panel_outputs_;
  product.steps = steps_;
  product.tile = tile_data(tile);
  product.rows = height(tile);
  kernels_->multiply(product);
}

}  // namespace leadout
