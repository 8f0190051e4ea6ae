// A drafter's context: copies of the target's residual stream, turned into keys and values.
//
// Both parts are native because a return to Python between layers, whose code has left the caches
// by then, costs as much as the work itself.
#pragma once

#include "attention.h"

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

class ContextWriter {
 public:
  ContextWriter(std::shared_ptr<Runtime> runtime, Matrix fuse, Norm norm,
                std::vector<std::shared_ptr<Attention>> layers, bool through_input_norms);

  int width() const { return fuse_.inputs; }
  void run(const float* features, const Round& round);

 private:
  std::shared_ptr<Runtime> runtime_;
  Matrix fuse_;
  Norm norm_;
  std::vector<std::shared_ptr<Attention>> layers_;
  bool through_input_norms_;
  std::vector<float> context_;
};

}  // namespace leadout
