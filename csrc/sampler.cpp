#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace leadout {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

void copy_padded(const float* logits, int count, float* out) {
  std::fill(std::copy_n(logits, count, out), out + round_up(count, kColumnStep), -kInfinity);
}

// Leaves the columns of the `count` largest values in `heap`, with the least of them first.
void select_largest(const float* values, int size, int count, int* heap) {
  const auto better = [values](int a, int b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  };
  for (int i = 0; i < count; ++i) heap[i] = i;
  std::make_heap(heap, heap + count, better);
  float least = values[heap[0]];
  for (int i = count; i < size; ++i) {
    if (values[i] <= least) continue;
    std::pop_heap(heap, heap + count, better);
    heap[count - 1] = i;
    std::push_heap(heap, heap + count, better);
    least = values[heap[0]];
  }
}

void apply_edits(const Pick& pick, int count, float* values) {
  for (size_t i = 0; i < pick.edited.size(); ++i) {
    const float* edit = pick.edits + 3 * i;
    const float biased = values[pick.edited[i]] + edit[0];
    values[pick.edited[i]] = (biased > 0 ? biased / edit[1] : biased * edit[1]) + edit[2];
  }
  if (pick.allowed.empty()) return;
  for (int word = 0; word < divide_up(count, 32); ++word) {
    const uint32_t bits = size_t(word) < pick.allowed.size() ? pick.allowed[word] : 0;
    if (bits == 0) {
      std::fill_n(values + word * 32, 32, -kInfinity);
      continue;
    }
    for (uint32_t banned = ~bits; banned; banned &= banned - 1) {
      values[word * 32 + __builtin_ctz(banned)] = -kInfinity;
    }
  }
}

std::pair<int, float> pick_column(const Kernels& kernels, const Pick& pick, const int32_t* tokens,
                                  int count, bool confidence, float* values, int* heap) {
  const int padded = round_up(count, kColumnStep);
  copy_padded(pick.logits, count, values);
  apply_edits(pick, count, values);
  const int top = kernels.argmax(values, padded);
  const bool greedy = pick.temperature == 0;
  if (top < 0 || (greedy && !confidence)) return {top, 0};
  kernels.exponentiate(values, padded, values[top], greedy ? 1 : 1 / pick.temperature);
  if (greedy) return {top, 1 / kernels.mass_from(values, padded, 0)};

  float floor = pick.min_p;
  if (pick.top_k > 0 && pick.top_k < count) {
    select_largest(values, count, pick.top_k, heap);
    floor = std::max(floor, values[heap[0]]);
  }
  const double total = kernels.mass_from(values, padded, floor);
  // No sorting: a winner outside the nucleus rules out itself and every lighter token, and the
  // rest race again under the same noise.
  for (;;) {
    const int winner = kernels.race(values, tokens, padded, floor, pick.noise_key);
    floor = std::nextafter(values[winner], kInfinity);
    if (pick.top_p >= 1 || values[winner] == 1 ||
        kernels.mass_from(values, padded, floor) < pick.top_p * total) {
      return {winner, values[winner] / total};
    }
  }
}

}  // namespace

std::vector<std::pair<int, float>> pick_tokens(Runtime& runtime, std::span<const Pick> picks,
                                               std::span<const int32_t> tokens, bool confidence) {
  runtime.workspace.reset();
  const int count = int(tokens.size());
  const size_t padded = round_up(count, kColumnStep), threads = runtime.pool.threads();
  float* values = runtime.workspace.take<float>(threads * padded);
  int* heaps = runtime.workspace.take<int>(threads * padded);
  int32_t* names = runtime.workspace.take<int32_t>(padded);
  if (std::any_of(picks.begin(), picks.end(), [](const Pick& p) { return p.temperature > 0; })) {
    std::copy(tokens.begin(), tokens.end(), names);
  }
  std::vector<std::pair<int, float>> picked(picks.size());
  runtime.pool.run(int(picks.size()), [&](int index, int thread) {
    const auto [column, probability] =
        pick_column(runtime.kernels, picks[index], names, count, confidence,
                    values + thread * padded, heaps + thread * padded);
    picked[index] = {column < 0 ? -1 : tokens[column], probability};
  });
  return picked;
}

std::pair<double, std::vector<int>> rank_logits(Runtime& runtime, std::span<const float> logits,
                                                int count) {
  runtime.workspace.reset();
  const int size = int(logits.size()), padded = round_up(size, kColumnStep);
  float* values = runtime.workspace.take<float>(padded);
  copy_padded(logits.data(), size, values);
  const int top = runtime.kernels.argmax(values, padded);
  // An exception would also fail the other requests whose rows are being picked.
  if (top < 0) return {NAN, {}};
  std::vector<int> best(std::min(count, size));
  if (!best.empty()) select_largest(values, size, int(best.size()), best.data());
  std::sort(best.begin(), best.end(),
            [&](int a, int b) { return std::pair(-logits[a], a) < std::pair(-logits[b], b); });
  runtime.kernels.exponentiate(values, padded, logits[top], 1);
  return {logits[top] + std::log(runtime.kernels.mass_from(values, padded, 0)), best};
}

}  // namespace leadout
