#include "context.h"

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

ContextWriter::ContextWriter(std::shared_ptr<Runtime> runtime, Matrix fuse, Norm norm,
                             std::vector<std::shared_ptr<Attention>> layers,
                             bool through_input_norms)
    : runtime_(std::move(runtime)),
      fuse_(std::move(fuse)),
      norm_(std::move(norm)),
      layers_(std::move(layers)),
      through_input_norms_(through_input_norms) {
  require(int(norm_.weight.size()) == fuse_.outputs, "the norm does not fit the context");
  for (const auto& layer : layers_) {
    require(layer->width() == fuse_.outputs, "a layer does not fit the context");
  }
}

void ContextWriter::run(const float* features, const Round& round) {
  const size_t width = fuse_.outputs;
  context_.resize(round.rows * width);
  runtime_->workspace.reset();
  const Projection projection{&fuse_, context_.data()};
  project(*runtime_, features, round.rows, {}, {&projection, 1});
  for_rows(*runtime_, round.rows, [&](int row, int) {
    float* values = context_.data() + row * width;
    norm_.apply(*runtime_, values, int(width), values);
  });
  for (const auto& layer : layers_) {
    layer->write_context(context_.data(), round, through_input_norms_);
  }
}

}  // namespace leadout
