// A gated delta net, with its states. `backends/interface.py` and `paging.py` specify both.
#pragma once

#include "linear.h"

namespace leadout {

struct DeltaWeights {
  Norm input_norm, output_norm;
  Matrix convolved, gate, decay, strength, output;
  std::vector<float> convolution;  // [kDeltaTaps][channel]
  std::vector<float> rates, decay_bias;
};

struct DeltaSettings {
  int head_dim;
  int key_heads;
  bool is_tiled;
  int draft_rows;
  float output_scale;
};

class DeltaNet : public Block {
 public:
  DeltaNet(std::shared_ptr<Runtime> runtime, DeltaWeights weights, DeltaSettings settings,
           PageTable table);

  int width() const override { return weights_.convolved.inputs; }
  void run(float* hidden, const Round& round) override;
  uint8_t* storage() const { return storage_.get(); }
  size_t pages() const { return table_.pages; }
  size_t page_bytes() const { return sizeof(float) * (state_size_ + kEarlierRows * row_size_); }

 private:
  static constexpr int kEarlierRows = kDeltaTaps - 1;

  // One row's projections.
  struct Row {
    const float *channels, *decays, *strengths;
  };
  // The positions of a slot's state, and after the last row in its ring.
  struct Progress {
    int held = -1, end = -1;
  };
  // A span's part in a pass. It takes the state from `origin` to `end`, and keeps that at `held`.
  struct Walk {
    int origin, first, held, end;
    bool is_start;
    const int32_t* entries;
    const float* snapshot;  // to start from, if any
    float *state, *ring;
    Row projected;  // of the first position
    float* gates;   // likewise. They become the result.
  };

  Walk plan(const Span& span, Row projected, float* gates) const;
  void advance(const Walk& walk, int key_head, float* scratch) const;
  void convolve(const Walk& walk, int start, int rows, int head, float* out) const;
  Row row_at(const Walk& walk, int position) const;
  void copy_row(Row row, int key_head, float* out) const;
  int value_head(int key_head, int member) const;
  float* page(int entry) const;
  float* in_ring(const Walk& walk, int position) const;

  std::shared_ptr<Runtime> runtime_;
  DeltaWeights weights_;
  DeltaSettings settings_;
  PageTable table_;
  int value_heads_, group_;
  Norm query_norm_, key_norm_;
  // In floats. A page is a state and kEarlierRows rows, and a slot a state and a ring of rows.
  size_t state_size_, row_size_, slot_size_;
  Bytes storage_;  // the pages, then the slots
  std::vector<float> blank_row_;
  std::vector<Progress> progress_;
};

}  // namespace leadout
