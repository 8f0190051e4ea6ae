#include "convolution.h"

#include <algorithm>

namespace leadout {

void Convolution::apply(Runtime& runtime, const Round& round, const float* rows, const float* less,
                        const float* onto, float* out) const {
  const int group_size = width / groups;
  for_rows(runtime, round.rows, [&](int row, int) {
    int first_row = 0;
    for (const Span& span : std::span(round.spans, round.sequences)) {
      if (span.first_row <= row) first_row = span.first_row;
    }
    float* sums = out + size_t(row) * width;
    if (onto) {
      std::copy_n(onto + size_t(row) * width, width, sums);
    } else {
      std::fill_n(sums, width, 0.0f);
    }
    for (int tap = 0; tap < std::min(taps, row - first_row + 1); ++tap) {
      const size_t source = size_t(row - tap) * width;
      for (int group = 0; group < groups; ++group) {
        const float own = kernels[row * kernel_stride + tap * groups + group];
        for (int i = group * group_size; i < (group + 1) * group_size; ++i) {
          const float value = less ? rows[source + i] - less[source + i] : rows[source + i];
          sums[i] += (base[tap * width + i] + own) * value;
        }
      }
    }
  });
}

}  // namespace leadout
