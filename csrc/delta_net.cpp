#include "delta_net.h"

#include <algorithm>
#include <cmath>

namespace leadout {
namespace {

constexpr float kEpsilon = 1e-6f;
// A smaller decay is 0, since its products would be subnormal, and slow on some processors.
constexpr float kLeastLogDecay = -40;

}  // namespace

DeltaNet::DeltaNet(std::shared_ptr<Runtime> runtime, DeltaWeights weights, DeltaSettings settings,
                   PageTable table)
    : runtime_(std::move(runtime)),
      weights_(std::move(weights)),
      settings_(settings),
      table_(table),
      value_heads_(int(weights_.rates.size())),
      progress_(table.slots) {
  const DeltaWeights& w = weights_;
  const int dim = settings.head_dim, keys = settings.key_heads, channels = w.convolved.outputs;
  require(dim > 0 && dim % kColumnStep == 0, "the head size must be a multiple of 32");
  require(keys > 0 && value_heads_ % keys == 0 && channels == (2 * keys + value_heads_) * dim &&
              w.gate.outputs == value_heads_ * dim && w.output.inputs == w.gate.outputs &&
              w.decay.outputs == value_heads_ && w.strength.outputs == value_heads_ &&
              w.gate.inputs == width() && w.decay.inputs == width() &&
              w.strength.inputs == width() && w.output.outputs == width() &&
              int(w.convolution.size()) == kDeltaTaps * channels &&
              int(w.decay_bias.size()) == value_heads_ && int(w.output_norm.weight.size()) == dim,
          "the delta net's weights do not fit each other");
  group_ = value_heads_ / keys;
  query_norm_ = {std::vector<float>(dim, 1.0f / dim), kEpsilon / dim};
  key_norm_ = {std::vector<float>(dim, 1 / std::sqrt(float(dim))), kEpsilon / dim};
  state_size_ = size_t(value_heads_) * dim * dim;
  row_size_ = channels + 2 * value_heads_;
  slot_size_ = state_size_ + (kEarlierRows + settings.draft_rows) * row_size_;
  storage_ = map_bytes(pages() * page_bytes() + table.slots * slot_size_ * sizeof(float));
  blank_row_.resize(row_size_);
}

void DeltaNet::run(float* hidden, const Round& round) {
  round.check(table_);
  Workspace& workspace = runtime_->workspace;
  workspace.reset();
  const DeltaWeights& w = weights_;
  const auto into = [&](const Matrix& matrix) {
    return Projection{&matrix, workspace.take<float>(size_t(round.rows) * matrix.padded_outputs())};
  };
  const Projection inputs[] = {into(w.convolved), into(w.gate), into(w.decay), into(w.strength)};
  Walk* walks = workspace.take<Walk>(round.sequences);
  for (int i = 0; i < round.sequences; ++i) {
    const auto own = [&](int input) {
      const auto& [matrix, out, scale, accumulate] = inputs[input];
      return out + size_t(round.spans[i].first_row) * matrix->padded_outputs();
    };
    walks[i] = plan(round.spans[i], {own(0), own(2), own(3)}, own(1));
  }
  project(*runtime_, hidden, round.rows, w.input_norm, inputs);

  const int dim = settings_.head_dim, keys = settings_.key_heads;
  const size_t scratch_size = size_t(3 * kPageTokens + group_ * dim) * dim;
  float* scratch = workspace.take<float>(scratch_size * runtime_->pool.threads());
  runtime_->pool.run(round.sequences * keys, [&](int index, int thread) {
    // Prefills come last among the spans, and take longest.
    advance(walks[round.sequences - 1 - index / keys], index % keys,
            scratch + thread * scratch_size);
  });
  for (int i = 0; i < round.sequences; ++i) {
    progress_[round.spans[i].slot] = {walks[i].held, walks[i].end};
  }
  const Projection output{&w.output, hidden, settings_.output_scale, true};
  project(*runtime_, inputs[1].out, round.rows, {}, {&output, 1});
}

DeltaNet::Walk DeltaNet::plan(const Span& span, Row projected, float* gates) const {
  const int32_t* entries = table_.of(span.slot);
  const int first = span.first_position, end = first + span.rows;
  const Progress progress = progress_[span.slot];
  const bool is_start = first == entries[0];
  require(is_start || (progress.held <= first && first <= progress.end),
          "a span does not go on from its slot's state");
  const float* snapshot = is_start && first ? page(entries[first / kPageTokens]) : nullptr;
  for (int place = first / kPageTokens + 1; place <= end / kPageTokens; ++place) {
    if (place < table_.width && entries[place]) page(entries[place]);  // a task must not throw
  }
  float* state = reinterpret_cast<float*>(storage() + pages() * page_bytes());
  state += span.slot * slot_size_;
  return {.origin = is_start ? first : progress.held,
          .first = first,
          .held = span.rows <= 1 + settings_.draft_rows ? first + 1 : end,
          .end = end,
          .is_start = is_start,
          .entries = entries,
          .snapshot = snapshot,
          .state = state,
          .ring = state + state_size_,
          .projected = projected,
          .gates = gates};
}

// It goes in steps that end with a page, and at the last row that is known to hold.
void DeltaNet::advance(const Walk& walk, int key_head, float* scratch) const {
  const DeltaWeights& w = weights_;
  const int dim = settings_.head_dim, keys = settings_.key_heads;
  const size_t head_size = size_t(dim) * dim, own = key_head * group_ * head_size;
  float *queries = scratch, *own_keys = queries + kPageTokens * dim;
  float *values = own_keys + kPageTokens * dim, *drafted = values + kPageTokens * dim;
  float* live = walk.state + own;
  if (walk.is_start && !walk.snapshot) std::fill_n(live, group_ * head_size, 0.0f);
  const float* from = walk.snapshot ? walk.snapshot + own : live;
  for (int start = walk.origin, stop; start < walk.end; start = stop) {
    stop = std::min(round_up(start + 1, kPageTokens), start < walk.held ? walk.held : walk.end);
    const int rows = stop - start;
    float* to = stop <= walk.held ? live : drafted;
    convolve(walk, start, rows, key_head, queries);
    convolve(walk, start, rows, keys + key_head, own_keys);
    for (int at = 0; at < rows * dim; at += dim) {
      query_norm_.apply(*runtime_, queries + at, dim, queries + at);
      key_norm_.apply(*runtime_, own_keys + at, dim, own_keys + at);
    }
    for (int member = 0; member < group_; ++member) {
      const int head = value_head(key_head, member);
      convolve(walk, start, rows, 2 * keys + head, values);
      float decays[kPageTokens], strengths[kPageTokens];
      for (int i = 0; i < rows; ++i) {
        const Row row = row_at(walk, start + i);
        const float logarithm = w.rates[head] * softplus(row.decays[head] + w.decay_bias[head]);
        decays[i] = logarithm < kLeastLogDecay ? 0 : std::exp(logarithm);
        strengths[i] = sigmoid(row.strengths[head]);
      }
      const float* source = from + member * head_size;
      runtime_->kernels.scan({queries, own_keys, values, decays, strengths, rows, dim, source,
                              to + member * head_size,
                              member + 1 < group_ ? source + head_size : source});
      for (int position = std::max(start, walk.first); position < stop; ++position) {
        float* result = values + (position - start) * dim;
        w.output_norm.apply(*runtime_, result, dim, result);
        float* gates = walk.gates + size_t(position - walk.first) * w.gate.outputs + head * dim;
        runtime_->kernels.swiglu(gates, result, dim);
      }
    }
    from = to;
    const int place = stop / kPageTokens;
    if (stop > walk.first && stop % kPageTokens == 0 && place < table_.width &&
        walk.entries[place]) {
      float* snapshot = page(walk.entries[place]);
      std::copy_n(to, group_ * head_size, snapshot + own);
      for (int i = 0; i < kEarlierRows; ++i) {
        const Row row = row_at(walk, stop - kEarlierRows + i);
        copy_row(row, key_head, snapshot + state_size_ + i * row_size_);
      }
    }
  }
  const int oldest = walk.held - kEarlierRows;
  for (int at = walk.is_start ? oldest : std::max(oldest, walk.first); at < walk.end; ++at) {
    copy_row(row_at(walk, at), key_head, in_ring(walk, at));
  }
}

// Heads are counted through the queries, the keys and the values.
void DeltaNet::convolve(const Walk& walk, int start, int rows, int head, float* out) const {
  const int dim = settings_.head_dim;
  const float* sources[kEarlierRows + kPageTokens];
  for (int i = 0; i < kEarlierRows + rows; ++i) {
    sources[i] = row_at(walk, start - kEarlierRows + i).channels + head * dim;
  }
  for (int i = 0; i < rows; ++i) {
    runtime_->kernels.convolve_silu(sources + i, weights_.convolution.data() + head * dim,
                                    weights_.convolved.outputs, dim, out + i * dim);
  }
}

DeltaNet::Row DeltaNet::row_at(const Walk& walk, int position) const {
  const int channels = weights_.convolved.outputs;
  if (position >= walk.first) {
    const size_t row = position - walk.first, heads = row * weights_.decay.padded_outputs();
    const Row& first = walk.projected;
    return {first.channels + row * channels, first.decays + heads, first.strengths + heads};
  }
  const float* stored = walk.is_start ? blank_row_.data() : in_ring(walk, position);
  if (walk.snapshot) {
    stored = walk.snapshot + state_size_ + (position - walk.first + kEarlierRows) * row_size_;
  }
  return {stored, stored + channels, stored + channels + value_heads_};
}

// Only what belongs to the key head.
void DeltaNet::copy_row(Row row, int key_head, float* out) const {
  const int dim = settings_.head_dim, keys = settings_.key_heads;
  const auto copy = [&](int head) {
    std::copy_n(row.channels + head * dim, dim, out + head * dim);
  };
  copy(key_head);
  copy(keys + key_head);
  float* decays = out + weights_.convolved.outputs;
  for (int member = 0; member < group_; ++member) {
    const int head = value_head(key_head, member);
    copy(2 * keys + head);
    decays[head] = row.decays[head];
    decays[value_heads_ + head] = row.strengths[head];
  }
}

int DeltaNet::value_head(int key_head, int member) const {
  return settings_.is_tiled ? member * settings_.key_heads + key_head : key_head * group_ + member;
}

float* DeltaNet::page(int entry) const {
  require(entry > 0 && entry <= table_.pages, "a page lies outside the cache");
  return reinterpret_cast<float*>(storage() + (entry - 1) * page_bytes());
}

float* DeltaNet::in_ring(const Walk& walk, int position) const {
  return walk.ring + (position + kEarlierRows) % (kEarlierRows + settings_.draft_rows) * row_size_;
}

}  // namespace leadout
