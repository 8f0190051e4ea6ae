// The feed-forward half of a layer: routed experts, an MLP that every row takes, or both.
#pragma once

#include <optional>

#include "expert_store.h"
#include "linear.h"

namespace leadout {

struct Mlp {
  Matrix gate, up, down;

  size_t bytes() const { return gate.bytes() + up.bytes() + down.bytes(); }
  // Points the matrices at their weights, which follow each other.
  void place(uint8_t* weights);
};

struct Router {
  Matrix matrix;
  std::vector<float> selection_bias;  // empty for none
  int top_k;
  bool sigmoid;  // else a softmax over all the experts
  bool normalize;
  float softcap;
  float scale;
  std::optional<Matrix> shared_gate = {};  // its sigmoid weighs the shared MLP

  // Writes the chosen experts and their weights. Overwrites `logits`.
  void choose(float* logits, int* experts, float* weights) const;
};

class FeedForward : public Block {
 public:
  // With a store, the experts have no weights of their own, and are those from `first_stored` on.
  FeedForward(std::shared_ptr<Runtime> runtime, Norm norm, std::optional<Router> router,
              std::vector<Mlp> experts, std::optional<Mlp> shared, float output_scale,
              std::shared_ptr<ExpertStore> store = nullptr, int first_stored = 0);

  int width() const override { return mlps_[0].gate.inputs; }
  void run(float* hidden, const Round& round) override;

 private:
  // An MLP with the rows that go through it.
  struct Group {
    Mlp* mlp;
    int count;
    int* rows;
    float* weights;
    Operand gate_input, up_input, down_input;
    // Of the pages of an expert that has yet to be checked, or null.
    uint32_t* sum;

    void add_pages(const Kernels& kernels, const Matrix& matrix, int column, int columns) const;
  };

  std::span<Group> route(const float* hidden, int rows);
  void gather(const float* hidden, int rows, std::span<Group> groups);
  void run_stored(std::span<Group> groups, float* hidden, int rows);
  // False if a deferred check has failed, which leaves `hidden` wrong.
  bool run_lent(std::span<Group> groups, std::span<const int> ids, float* hidden, int rows,
                bool defers_checks);
  void expand(std::span<Group> groups);
  void contract(std::span<Group> groups, float* hidden);

  std::shared_ptr<Runtime> runtime_;
  Norm norm_;
  std::optional<Router> router_;
  std::vector<Mlp> mlps_;  // the experts, then the shared MLP
  int experts_;
  float output_scale_;
  std::shared_ptr<ExpertStore> store_;
  int first_stored_;
};

}  // namespace leadout
