// The attention half of a layer, with its own paged cache.
#pragma once

#include <optional>

#include "linear.h"

namespace leadout {

// The cosines and sines of a round's rows, worked out once for all the layers that share them.
class Rotary {
 public:
  Rotary(std::vector<float> frequencies, float amplitude);

  int pairs() const { return int(frequencies_.size()); }
  void prepare(Runtime& runtime, const int* positions, int rows);
  void apply(const Runtime& runtime, int row, float* head) const;

 private:
  std::vector<float> frequencies_;
  float amplitude_;
  std::vector<int> positions_;
  std::vector<float> table_;  // [row][cosines, sines][pair]
};

struct AttentionWeights {
  Norm input_norm, query_norm, key_norm;
  Matrix query, key, value, output;
  std::optional<Matrix> gate;  // for each head or each channel
};

struct AttentionSettings {
  int head_dim;
  int window;  // 0 for none
  bool causal;
  float score_scale;
  float output_scale;
  bool has_sigmoid_gates = false;  // else they are softplus
};

struct PagedCache {
  CacheType type;
  float key_scale, value_scale;
  PageTable table;
};

class Attention : public Block {
 public:
  Attention(std::shared_ptr<Runtime> runtime, AttentionWeights weights, AttentionSettings settings,
            std::shared_ptr<Rotary> rotary, PagedCache cache);

  int width() const override { return weights_.query.inputs; }
  void run(float* hidden, const Round& round) override;
  // Stores keys and values made from `context`, without attending.
  void write_context(const float* context, const Round& round, bool normalize);
  uint8_t* storage() const { return storage_.get(); }
  size_t pages() const { return cache_.table.pages; }
  size_t page_bytes() const { return page_bytes_; }

 private:
  // Some rows of one sequence, against one KV head, over a run of key segments.
  struct Task {
    const Span* span;
    int first_row, rows, kv_head;
    int first_segment, end_segment;
    float* state;  // where a task that was split by segment leaves its part
  };
  struct Projected {
    float *queries, *gates, *out;
  };

  // Returns, for each row and KV head, whether the key and the value were finite.
  const bool* store(float* keys, float* values, const Round& round);
  void spoil_rows(float* hidden, const bool* finite, const Round& round) const;
  void attend(const Projected& projected, const Round& round);
  void attend_segments(const Task& task, const Projected& projected, float* scratch) const;
  void merge(float* state, const float* later, int queries) const;
  void finish(const Task& task, const float* state, const Projected& projected) const;
  int first_key(const Span& span, int row) const;
  int end_key(const Span& span, int row) const;
  size_t state_size(int queries) const;

  std::shared_ptr<Runtime> runtime_;
  AttentionWeights weights_;
  AttentionSettings settings_;
  std::shared_ptr<Rotary> rotary_;
  PagedCache cache_;
  const CacheKernels& kernels_;
  int kv_heads_, group_;
  size_t head_bytes_, page_bytes_;
  Bytes storage_;  // [page][KV head]
};

}  // namespace leadout
