#include "attention.h"

#include <algorithm>
#include <cmath>

namespace leadout {
namespace {

// Keys are attended in segments that start at multiples of this, and the segments are merged in
// order. One thread may do them all or each may have its own; the arithmetic is the same.
constexpr int kSegmentTokens = 8 * kSpanTokens;
constexpr int kTaskQueries = 72;

}  // namespace

Rotary::Rotary(std::vector<float> frequencies, float amplitude)
    : frequencies_(std::move(frequencies)), amplitude_(amplitude) {}

void Rotary::prepare(Runtime& runtime, const int* positions, int rows) {
  if (std::equal(positions, positions + rows, positions_.begin(), positions_.end())) return;
  positions_.assign(positions, positions + rows);
  table_.resize(size_t(rows) * 2 * pairs());
  for_rows(runtime, rows, [&](int row, int) {
    float* cosines = table_.data() + size_t(row) * 2 * pairs();
    for (int i = 0; i < pairs(); ++i) {
      const float angle = float(positions[row]) * frequencies_[i];
      cosines[i] = std::cos(angle) * amplitude_;
      cosines[pairs() + i] = std::sin(angle) * amplitude_;
    }
  });
}

void Rotary::apply(const Runtime& runtime, int row, float* head) const {
  const float* cosines = table_.data() + size_t(row) * 2 * pairs();
  runtime.kernels.rotate(head, cosines, cosines + pairs(), pairs());
}

Attention::Attention(std::shared_ptr<Runtime> runtime, AttentionWeights weights,
                     AttentionSettings settings, std::shared_ptr<Rotary> rotary, PagedCache cache)
    : runtime_(std::move(runtime)),
      weights_(std::move(weights)),
      settings_(settings),
      rotary_(std::move(rotary)),
      cache_(cache),
      kernels_(runtime_->kernels.caches[int(cache.type)]) {
  const AttentionWeights& w = weights_;
  const int head_dim = settings.head_dim;
  require(head_dim > 0 && head_dim <= kMostHeadDim && head_dim % kColumnStep == 0 &&
              2 * rotary_->pairs() <= head_dim,
          "the head size must be a multiple of 32, up to 1,024");
  require(w.key.outputs % head_dim == 0 && w.query.outputs % w.key.outputs == 0 &&
              w.value.outputs == w.key.outputs && w.output.inputs == w.query.outputs &&
              w.key.inputs == width() && w.value.inputs == width() && w.output.outputs == width(),
          "the attention matrices do not fit each other");
  kv_heads_ = w.key.outputs / head_dim;
  group_ = w.query.outputs / w.key.outputs;
  head_bytes_ = kernels_.head_bytes(head_dim);
  page_bytes_ = kv_heads_ * head_bytes_;
  storage_ = map_bytes(cache.table.pages * page_bytes_);
}

void Attention::run(float* hidden, const Round& round) {
  Workspace& workspace = runtime_->workspace;
  workspace.reset();
  const AttentionWeights& w = weights_;
  Projection inputs[4];
  size_t used = 0;
  const auto add = [&](const Matrix& matrix) {
    inputs[used] = {&matrix, workspace.take<float>(size_t(round.rows) * matrix.padded_outputs())};
    return inputs[used++].out;
  };
  float *queries = add(w.query), *keys = add(w.key), *values = add(w.value);
  float* gates = w.gate ? add(*w.gate) : nullptr;
  project(*runtime_, hidden, round.rows, w.input_norm, {inputs, used});
  const bool* finite = store(keys, values, round);

  float* attended = workspace.take<float>(size_t(round.rows) * w.query.outputs);
  attend({queries, gates, attended}, round);
  const Projection output{&w.output, hidden, settings_.output_scale, true};
  project(*runtime_, attended, round.rows, {}, {&output, 1});
  spoil_rows(hidden, finite, round);
}

// The cache holds a stand-in for what is not finite, so the rows from there on become NaN here.
void Attention::spoil_rows(float* hidden, const bool* finite, const Round& round) const {
  for (const Span& span : std::span(round.spans, round.sequences)) {
    const size_t end = span.first_row + span.rows;
    const bool* fault = std::find(finite + span.first_row * kv_heads_, finite + end * kv_heads_, 0);
    std::fill(hidden + (fault - finite) / kv_heads_ * width(), hidden + end * width(), NAN);
  }
}

void Attention::write_context(const float* context, const Round& round, bool normalize) {
  runtime_->workspace.reset();
  const size_t size = size_t(round.rows) * weights_.key.outputs;
  const Projection inputs[] = {{&weights_.key, runtime_->workspace.take<float>(size)},
                               {&weights_.value, runtime_->workspace.take<float>(size)}};
  const Norm none;
  project(*runtime_, context, round.rows, normalize ? weights_.input_norm : none, inputs);
  store(inputs[0].out, inputs[1].out, round);
}

const bool* Attention::store(float* keys, float* values, const Round& round) {
  int* positions = runtime_->workspace.take<int>(round.rows);
  uint8_t** pages = runtime_->workspace.take<uint8_t*>(round.rows);
  round.check(cache_.table);
  for (const Span& span : std::span(round.spans, round.sequences)) {
    for (int i = 0; i < span.rows; ++i) {
      const int position = positions[span.first_row + i] = span.first_position + i;
      const int page = cache_.table.of(span.slot)[position / kPageTokens];
      require(page >= 0 && page < cache_.table.pages, "a page lies outside the cache");
      pages[span.first_row + i] = storage_.get() + page * page_bytes_;
    }
  }
  rotary_->prepare(*runtime_, positions, round.rows);

  const int head_dim = settings_.head_dim;
  bool* finite = runtime_->workspace.take<bool>(size_t(round.rows) * kv_heads_);
  const auto is_finite = [&](const float* head) {
    return std::isfinite(runtime_->kernels.peak_magnitude(head, head_dim));
  };
  runtime_->pool.run(divide_up(round.rows, kPageTokens) * kv_heads_, [&](int index, int) {
    const int head = index % kv_heads_, first_row = index / kv_heads_ * kPageTokens;
    for (int row = first_row; row < std::min(first_row + kPageTokens, round.rows); ++row) {
      const size_t offset = (size_t(row) * kv_heads_ + head) * head_dim;
      float *key = keys + offset, *value = values + offset;
      weights_.key_norm.apply(*runtime_, key, head_dim, key);
      rotary_->apply(*runtime_, row, key);
      if (cache_.type == CacheType::kInt8) runtime_->kernels.hadamard(key, head_dim);
      finite[row * kv_heads_ + head] = is_finite(key) && is_finite(value);
      if (cache_.type == CacheType::kFp8) {
        const float key_scale = cache_.key_scale, value_scale = cache_.value_scale;
        for (int i = 0; i < head_dim; ++i) key[i] /= key_scale;
        for (int i = 0; i < head_dim; ++i) value[i] /= value_scale;
      }
      kernels_.store(key, value, head_dim, positions[row] % kPageTokens,
                     pages[row] + head * head_bytes_);
    }
  });
  return finite;
}

int Attention::first_key(const Span& span, int row) const {
  const int position = span.first_position + row - span.first_row;
  return settings_.window ? std::max(position - settings_.window + 1, 0) : 0;
}

int Attention::end_key(const Span& span, int row) const {
  const int position = span.first_position + row - span.first_row;
  const int end = span.first_position + span.rows;
  if (settings_.causal) return position + 1;
  return settings_.window ? std::min(end, position + settings_.window) : end;
}

// A state is the sums of `queries` queries, then their peaks, then their totals.
size_t Attention::state_size(int queries) const {
  return round_up(size_t(queries) * (settings_.head_dim + 2), size_t(kColumnStep));
}

void Attention::attend(const Projected& projected, const Round& round) {
  Workspace& workspace = runtime_->workspace;
  const int task_rows = std::max(kTaskQueries / group_, 1), threads = runtime_->pool.threads();
  Task* whole = workspace.take<Task>(size_t(round.rows) * kv_heads_);
  int whole_count = 0, segments = 0;
  for (const Span& span : std::span(round.spans, round.sequences)) {
    for (int head = 0; head < kv_heads_; ++head) {
      // Later rows see more keys, so they start first.
      for (int end = span.first_row + span.rows; end > span.first_row; end -= task_rows) {
        const int first = std::max(end - task_rows, span.first_row);
        const int first_segment = first_key(span, first) / kSegmentTokens;
        const int end_segment = divide_up(end_key(span, end - 1), kSegmentTokens);
        whole[whole_count++] = {&span,         first,       end - first, head,
                                first_segment, end_segment, nullptr};
        segments += end_segment - first_segment;
      }
    }
  }

  const int most_queries = task_rows * group_;
  const size_t scratch_size =
      3 * state_size(most_queries) + Attend::scratch_size(most_queries, settings_.head_dim);
  float* scratch = workspace.take<float>(scratch_size * threads);
  const auto run = [&](const Task* tasks, int count) {
    runtime_->pool.run(count, [&](int index, int thread) {
      attend_segments(tasks[index], projected, scratch + thread * scratch_size);
    });
  };
  if (whole_count >= 4 * threads || segments == whole_count) return run(whole, whole_count);

  // Too few tasks to keep the threads busy, so every segment becomes one.
  Task* parts = workspace.take<Task>(segments);
  const Task** first_parts = workspace.take<const Task*>(whole_count);
  Task* part = parts;
  for (int i = 0; i < whole_count; ++i) {
    const Task& task = whole[i];
    first_parts[i] = part;
    for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
      *part++ = {task.span,
                 task.first_row,
                 task.rows,
                 task.kv_head,
                 segment,
                 segment + 1,
                 workspace.take<float>(state_size(task.rows * group_))};
    }
  }
  run(parts, segments);
  runtime_->pool.run(whole_count, [&](int index, int) {
    const Task& task = whole[index];
    const Task* own = first_parts[index];
    for (int i = 1; i < task.end_segment - task.first_segment; ++i) {
      merge(own->state, own[i].state, task.rows * group_);
    }
    finish(task, own->state, projected);
  });
}

void Attention::attend_segments(const Task& task, const Projected& projected,
                                float* scratch) const {
  const int head_dim = settings_.head_dim, count = task.rows * group_;
  const size_t size = state_size(count);
  float* state = task.state ? task.state : scratch;
  float *later = scratch + size, *queries = later + size;
  // The bounds take the room that a state has for its peaks and totals.
  int* first_keys = reinterpret_cast<int*>(queries + count * head_dim);
  int* end_keys = first_keys + count;

  const bool spreads = cache_.type == CacheType::kInt8;
  const float scale = settings_.score_scale * cache_.key_scale * kernels_.unit /
                      (spreads ? head_dim & -head_dim : 1);
  for (int i = 0; i < count; ++i) {
    const int row = task.first_row + i / group_, head = task.kv_head * group_ + i % group_;
    float* query = queries + i * head_dim;
    const float* raw = projected.queries + size_t(row) * weights_.query.outputs + head * head_dim;
    weights_.query_norm.apply(*runtime_, raw, head_dim, query);
    rotary_->apply(*runtime_, row, query);
    if (spreads) runtime_->kernels.hadamard(query, head_dim);
    for (int channel = 0; channel < head_dim; ++channel) query[channel] *= scale;
  }

  const int last_row = task.first_row + task.rows - 1;
  const int last_key =
      std::min(end_key(*task.span, last_row), task.end_segment * kSegmentTokens) - 1;
  for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
    const int low = segment * kSegmentTokens, high = low + kSegmentTokens;
    for (int i = 0; i < count; ++i) {
      first_keys[i] = std::clamp(first_key(*task.span, task.first_row + i / group_), low, high);
      end_keys[i] = std::clamp(end_key(*task.span, task.first_row + i / group_), low, high);
    }
    float* out = segment == task.first_segment ? state : later;
    kernels_.attend({queries, first_keys, end_keys, count, head_dim,
                     storage_.get() + task.kv_head * head_bytes_, page_bytes_,
                     cache_.table.of(task.span->slot), out, out + count * head_dim,
                     out + count * (head_dim + 1), queries + size, last_key});
    if (out == later) merge(state, later, count);
  }
  if (!task.state) finish(task, state, projected);
}

// A segment in which a query sees no key gets the factor 0, and the other exactly 1.
void Attention::merge(float* state, const float* later, int queries) const {
  const int head_dim = settings_.head_dim, peaks = queries * head_dim, totals = peaks + queries;
  for (int i = 0; i < queries; ++i) {
    const float peak = std::max(state[peaks + i], later[peaks + i]);
    const float keep = std::exp(state[peaks + i] - peak), add = std::exp(later[peaks + i] - peak);
    state[peaks + i] = peak;
    state[totals + i] = state[totals + i] * keep + later[totals + i] * add;
    for (int c = i * head_dim; c < (i + 1) * head_dim; ++c)
      state[c] = state[c] * keep + later[c] * add;
  }
}

void Attention::finish(const Task& task, const float* state, const Projected& projected) const {
  const int head_dim = settings_.head_dim, count = task.rows * group_;
  const bool channel_gates = weights_.gate && weights_.gate->outputs == weights_.query.outputs;
  for (int i = 0; i < count; ++i) {
    const size_t row = task.first_row + i / group_, head = task.kv_head * group_ + i % group_;
    const size_t offset = row * weights_.query.outputs + head * head_dim;
    float factor = cache_.value_scale * kernels_.unit / state[count * (head_dim + 1) + i];
    if (weights_.gate && !channel_gates) {
      const float gate = projected.gates[row * weights_.gate->padded_outputs() + head];
      factor *= settings_.has_sigmoid_gates ? sigmoid(gate) : softplus(gate);
    }
    float* out = projected.out + offset;
    for (int c = 0; c < head_dim; ++c) out[c] = state[i * head_dim + c] * factor;
    if (channel_gates && settings_.has_sigmoid_gates) {
      runtime_->kernels.gate_by_sigmoid(out, projected.gates + offset, head_dim);
    } else if (channel_gates) {
      for (int c = 0; c < head_dim; ++c) out[c] *= softplus(projected.gates[offset + c]);
    }
  }
}

}  // namespace leadout
