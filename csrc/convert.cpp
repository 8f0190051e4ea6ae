#include "convert.h"

#include <algorithm>
#include <cmath>

namespace leadout {
namespace {

template <class Task>
void for_widened_rows(Runtime& runtime, const FloatRows& source, const Task& task) {
  constexpr int kRun = 32;
  require(source.width % kColumnStep == 0, "a matrix's inputs must be a multiple of 32");
  float* scratch = runtime.workspace.take<float>(size_t(runtime.pool.threads()) * source.width);
  runtime.pool.run(divide_up(source.rows, kRun), [&](int run, int thread) {
    float* values = scratch + size_t(thread) * source.width;
    for (int row = run * kRun; row < std::min((run + 1) * kRun, source.rows); ++row) {
      source.widen(runtime, row, values);
      task(size_t(row), values);
    }
  });
}

}  // namespace

void FloatRows::widen(const Runtime& runtime, size_t row, float* out) const {
  const size_t row_bytes = size_t(width) * (format == Format::kFloat32 ? 4 : 2);
  runtime.kernels.widen(format, values + row * row_bytes, width, out);
}

float peak_magnitude(Runtime& runtime, const FloatRows& source) {
  runtime.workspace.reset();
  float* peaks = runtime.workspace.take<float>(source.rows);
  for_widened_rows(runtime, source, [&](size_t row, float* values) {
    peaks[row] = runtime.kernels.peak_magnitude(values, source.width);
  });
  float peak = 0;
  for (int row = 0; row < source.rows; ++row) {
    if (std::isnan(peaks[row])) return peaks[row];
    peak = std::max(peak, peaks[row]);
  }
  return peak;
}

void to_nvfp4(Runtime& runtime, const FloatRows& source, float global_scale, uint8_t* codes,
              uint8_t* scales) {
  runtime.workspace.reset();
  const int width = source.width;
  for_widened_rows(runtime, source, [&](size_t row, float* values) {
    runtime.kernels.to_nvfp4(values, width, source.format, global_scale, codes + row * width / 2,
                             scales + row * width / 16);
  });
}

void to_int8(Runtime& runtime, const FloatRows& source, int8_t* codes, uint16_t* scales) {
  runtime.workspace.reset();
  const int width = source.width;
  for_widened_rows(runtime, source, [&](size_t row, float* values) {
    runtime.kernels.to_int8(values, width, codes + row * width, scales + row * width / 32);
  });
}

void to_ggml(Runtime& runtime, const FloatRows& source, Format target, std::span<uint8_t> blocks) {
  require(target == Format::kQ50 || target == Format::kQ6K, "there is no quantiser for this type");
  const FormatKernels& format = runtime.kernels_for(target);
  const size_t row_bytes = size_t(source.width / format.block_values) * format.code_bytes;
  require(source.width % format.block_values == 0 && blocks.size() == source.rows * row_bytes,
          "the outputs do not fit the matrix");
  runtime.workspace.reset();
  const auto encode = target == Format::kQ50 ? runtime.kernels.to_q5_0 : runtime.kernels.to_q6_k;
  for_widened_rows(runtime, source, [&](size_t row, float* values) {
    encode(values, source.width, blocks.data() + row * row_bytes);
  });
}

}  // namespace leadout
