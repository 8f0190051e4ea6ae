// The feed-forward half of a layer: routed experts, an MLP that every row takes, or both.
#pragma once

#include <optional>

#include "linear.h"

namespace leadout {

struct Mlp {
  Matrix gate, up, down;
};

struct Router {
  Matrix matrix;
  std::vector<float> selection_bias;  // empty for none
  int top_k;
  bool sigmoid;  // else a softmax over all the experts
  bool normalize;
  float softcap;
  float scale;

  // Writes the chosen experts and their weights. Overwrites `logits`.
  void choose(float* logits, int* experts, float* weights) const;
};

class FeedForward : public Block {
 public:
  FeedForward(std::shared_ptr<Runtime> runtime, Norm norm, std::optional<Router> router,
              std::vector<Mlp> experts, std::optional<Mlp> shared, float output_scale);

  int width() const override { return mlps_[0].gate.inputs; }
  void run(float* hidden, const Round& round) override;

 private:
  // An MLP with the rows that go through it.
  struct Group {
    const Mlp* mlp;
    int count;
    int* rows;
    float* weights;
    Operand gate_input, up_input, down_input;
  };

  std::span<Group> route(const float* hidden, int rows);
  void gather(const float* hidden, int rows, std::span<Group> groups);
  void expand(std::span<Group> groups);
  void contract(std::span<Group> groups, float* hidden);

  std::shared_ptr<Runtime> runtime_;
  Norm norm_;
  std::optional<Router> router_;
  std::vector<Mlp> mlps_;  // the experts, then the shared MLP
  int experts_;
  float output_scale_;
};

}  // namespace leadout
