// Copying the target's residual stream for a drafter.
//
// It is native because a return to Python between layers, whose code has left the caches by then,
// costs as much as the work itself.
#pragma once

#include "linear.h"

namespace leadout {

// Copies the residual stream, through a norm, into rows that the owner keeps alive.
class Tap : public Block {
 public:
  Tap(std::shared_ptr<Runtime> runtime, Norm norm, float* out, int max_rows, int width,
      size_t row_stride);

  int width() const override { return width_; }
  void run(float* hidden, const Round& round) override;

 private:
  std::shared_ptr<Runtime> runtime_;
  Norm norm_;
  float* out_;
  int max_rows_, width_;
  size_t row_stride_;
};

}  // namespace leadout
