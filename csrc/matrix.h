// Weights in the kernels' layout, and activations encoded to match them.
#pragma once

#include "runtime.h"

namespace leadout {

struct Matrix {
  // `codes` and `scales` are row-major, as in a checkpoint. An offset follows its scale. Plain
  // formats have no scales, and ggml's have theirs among the codes. Unless `place` is empty, the
  // result lies at its start.
  Matrix(Runtime& runtime, Format format, int outputs, int inputs, const uint8_t* codes,
         const uint8_t* scales, float scale, std::span<uint8_t> place = {});
  // One whose packed weights its owner will point `data` at.
  Matrix(const Runtime& runtime, Format format, int outputs, int inputs, float scale);

  int padded_outputs() const { return round_up(outputs, kColumnStep); }
  size_t bytes() const { return padded_outputs() * output_bytes; }
  // The panels from output `column` on, which is a multiple of kColumnStep.
  const uint8_t* from(int column) const { return data.get() + column * output_bytes; }
  // The weights of one output, times `factor`.
  void unpack(const Runtime& runtime, int output, float factor, float* out) const;

  Format format;
  int outputs;
  int inputs;
  float scale;
  size_t output_bytes;
  Bytes data;
};

// Rows of activations in the workspace, cut into tiles of nearly equal height.
class Operand {
 public:
  Operand() = default;
  Operand(Runtime& runtime, Format format, int rows, int width);
  // As above, with a tile for each row.
  static Operand untiled(Runtime& runtime, Format format, int rows, int width);

  explicit operator bool() const { return data_; }
  int tiles() const { return tiles_; }
  int first_row(int tile) const { return int(int64_t(tile) * rows_ / tiles_); }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }

  // Encodes `count` values from `column` on, for the row at `offset` within a tile.
  void encode(int tile, int offset, const float* values, int column, int count) const;
  void copy_row(int tile, int offset, const Operand& untiled, int row) const;

  // Multiplies a tile by outputs [column, column + count) of `matrix`. The caller has set `out`,
  // `scales`, `accumulate` and `next`.
  void multiply(int tile, const Matrix& matrix, int column, int count, Product& product) const;

 private:
  uint8_t* tile_data(int tile) const {
    return data_ + size_t(first_row(tile)) * steps_ * kernels_->step_bytes;
  }

  const FormatKernels* kernels_ = nullptr;
  const Codebook* codebook_ = nullptr;
  uint8_t* data_ = nullptr;
  int panel_outputs_ = 0;
  int rows_ = 0;
  int steps_ = 0;
  int tiles_ = 0;
};

}  // namespace leadout
