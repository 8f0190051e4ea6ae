#include "tap.h"

#include <utility>

namespace leadout {

Tap::Tap(std::shared_ptr<Runtime> runtime, Norm norm, float* out, int max_rows, int width,
         size_t row_stride)
    : runtime_(std::move(runtime)),
      norm_(std::move(norm)),
      out_(out),
      max_rows_(max_rows),
      width_(width),
      row_stride_(row_stride) {
  require(norm_.weight.empty() || int(norm_.weight.size()) == width, "the norm does not fit");
}

void Tap::run(float* hidden, const Round& round) {
  require(round.rows <= max_rows_, "the tap has too few rows");
  for_rows(*runtime_, round.rows, [&](int row, int) {
    norm_.apply(*runtime_, hidden + size_t(row) * width_, width_, out_ + row * row_stride_);
  });
}

}  // namespace leadout
