// Converting floating-point matrices at load, row by row.
#pragma once

#include <span>

#include "runtime.h"

namespace leadout {

struct FloatRows {
  Format format;
  const uint8_t* values;
  int rows, width;

  void widen(const Runtime& runtime, size_t row, float* out) const;
};

// The largest magnitude; a NaN if there is one.
float peak_magnitude(Runtime& runtime, const FloatRows& source);
void to_nvfp4(Runtime& runtime, const FloatRows& source, float global_scale, uint8_t* codes,
              uint8_t* scales);
void to_int8(Runtime& runtime, const FloatRows& source, int8_t* codes, uint16_t* scales);
// Q5_0 or Q6_K, as a GGUF file holds them.
void to_ggml(Runtime& runtime, const FloatRows& source, Format target, std::span<uint8_t> blocks);

}  // namespace leadout
