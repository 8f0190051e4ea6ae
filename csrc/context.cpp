#include "context.h"

#include <algorithm>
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
  const size_t width = this->width();
  for (const Span& span : std::span(round.spans, round.sequences)) {
    require(span.first_row >= 0 && span.rows > 0 && span.rows <= round.rows - span.first_row,
            "a span lies outside the rows");
    const float* rows = features + span.first_row * width;
    const int offset = span.first_position % kPageTokens;
    Waiting& waiting = waiting_before(span);
    if (offset + span.rows < kPageTokens) {
      waiting.rows.resize(kPageTokens * width);
      std::copy_n(rows, span.rows * width, waiting.rows.data() + offset * width);
      waiting.end += span.rows;
    } else {
      stage_waiting(span.slot, waiting);
      stage(span.slot, span.first_position, span.rows, rows);
    }
  }
  write_staged();
}

void ContextWriter::flush(std::span<const Span> spans) {
  for (const Span& span : spans) stage_waiting(span.slot, waiting_before(span));
  write_staged();
}

// Drops rejected rows, and all that an earlier request left in the slot: a new one starts at the
// start of a page, before which nothing ever waits.
ContextWriter::Waiting& ContextWriter::waiting_before(const Span& span) {
  const int position = span.first_position;
  require(position >= 0, "a position is negative");
  Waiting& waiting = waiting_[span.slot];
  if (position < waiting.first || position > waiting.end) waiting.first = position;
  waiting.end = position;
  return waiting;
}

void ContextWriter::stage(int slot, int first_position, int rows, const float* features) {
  staged_spans_.push_back({int(staged_.size() / width()), rows, first_position, slot});
  staged_.insert(staged_.end(), features, features + size_t(rows) * width());
}

void ContextWriter::stage_waiting(int slot, Waiting& waiting) {
  if (waiting.first == waiting.end) return;
  stage(slot, waiting.first, waiting.end - waiting.first,
        waiting.rows.data() + size_t(waiting.first % kPageTokens) * width());
  waiting.first = waiting.end;
}

void ContextWriter::write_staged() {
  if (staged_spans_.empty()) return;
  const std::vector<Span> spans = std::exchange(staged_spans_, {});
  const Round round{spans.data(), int(spans.size()), int(staged_.size() / width())};
  const size_t width = fuse_.outputs;
  context_.resize(round.rows * width);
  runtime_->workspace.reset();
  const Projection projection{&fuse_, context_.data()};
  project(*runtime_, staged_.data(), round.rows, {}, {&projection, 1});
  staged_.clear();
  for_rows(*runtime_, round.rows, [&](int row, int) {
    float* values = context_.data() + row * width;
    norm_.apply(*runtime_, values, int(width), values);
  });
  for (const auto& layer : layers_) {
    layer->write_context(context_.data(), round, through_input_norms_);
  }
}

}  // namespace leadout
