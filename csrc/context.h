// A drafter's context: copies of the target's residual stream, turned into keys and values.
//
// Both parts are native because a return to Python between layers, whose code has left the caches
// by then, costs as much as the work itself.
#pragma once

#include <unordered_map>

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

// A stream's rows wait until their page fills or a draft needs them. A paused drafter's weights
// are then read once a page, and not once a token.
class ContextWriter {
 public:
  ContextWriter(std::shared_ptr<Runtime> runtime, Matrix fuse, Norm norm,
                std::vector<std::shared_ptr<Attention>> layers, bool through_input_norms);

  int width() const { return fuse_.inputs; }
  void run(const float* features, const Round& round);
  // Writes what waits before each span's first position.
  void flush(std::span<const Span> spans);

 private:
  // The features of positions [first, end), which lie in one page, by position within the page.
  struct Waiting {
    int first = 0, end = 0;
    std::vector<float> rows;
  };

  Waiting& waiting_before(const Span& span);
  void stage(int slot, int first_position, int rows, const float* features);
  void stage_waiting(int slot, Waiting& waiting);
  void write_staged();

  std::shared_ptr<Runtime> runtime_;
  Matrix fuse_;
  Norm norm_;
  std::vector<std::shared_ptr<Attention>> layers_;
  bool through_input_norms_;
  std::unordered_map<int, Waiting> waiting_;  // by slot
  std::vector<Span> staged_spans_;
  std::vector<float> staged_, context_;
};

}  // namespace leadout
