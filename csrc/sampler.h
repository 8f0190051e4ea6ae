// Choosing tokens from rows of logits. leadout.backends.reference.sampling is the specification.
#pragma once

#include <span>
#include <utility>

#include "runtime.h"

namespace leadout {

struct Pick {
  const float* logits;
  float temperature;
  int top_k;
  float top_p, min_p;
  uint64_t noise_key;
  std::span<const int32_t> edited;
  const float* edits;                // [edited][bias, repetition penalty, shift]
  std::span<const int32_t> allowed;  // a bit for each token; empty allows all
};

// The token, or -1 if the row has no usable logit, and its probability if `confidence` is set.
// `tokens` names the token of each column; edits and masks go by column.
std::vector<std::pair<int, float>> pick_tokens(Runtime& runtime, std::span<const Pick> picks,
                                               std::span<const int32_t> tokens, bool confidence);

// The log of the sum of exponentials, and the `count` largest columns, largest first.
std::pair<double, std::vector<int>> rank_logits(Runtime& runtime, std::span<const float> logits,
                                                int count);

}  // namespace leadout
