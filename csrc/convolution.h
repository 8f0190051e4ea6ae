// DFlash2's causal convolution over the rows of a span. leadout.backends.reference.ops.convolve is
// the specification.
#pragma once

#include "linear.h"

namespace leadout {

struct Convolution {
  const float* base;  // [taps][width]
  int taps, width;
  // Each row's own part of its kernel, [taps][groups], with the rows `kernel_stride` apart.
  const float* kernels;
  size_t kernel_stride;
  int groups;

  // out = onto + the convolution of (rows - less). `less` and `onto` are both null, or neither.
  void apply(Runtime& runtime, const Round& round, const float* rows, const float* less,
             const float* onto, float* out) const;
};

}  // namespace leadout
