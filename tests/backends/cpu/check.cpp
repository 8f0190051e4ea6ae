// Checks every kernel set that this processor can run. It needs no Python, so it can be
// cross-compiled, emulated and sanitised:
//
//   cmake -B build/check -DLEADOUT_NATIVE_CHECK=ON
//   cmake --build build/check && build/check/native_check FOLDER
//
// The folder has a sample of each of ggml's types, as test_aarch64.py writes them.
// It prints a line for each set, fastest first, and each failure on standard error.

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "attention.h"
#include "convert.h"
#include "delta_net.h"
#include "feed_forward.h"
#include "sampler.h"
#include "samples.h"

namespace leadout {
namespace {

using Floats = std::vector<float>;
using SharedRuntime = std::shared_ptr<Runtime>;

// Past the tallest tile, so that some rows are split between tiles.
constexpr int kMostRows = kMaxTileRows + 3;

bool rounds_inputs(Format format) {
  return !is_plain(format) && format != Format::kFp8By32 && format != Format::kFp8By128;
}

// One kernel set on one thread and on several, and the portable set to judge it by.
struct Subject {
  explicit Subject(const std::string& name)
      : single(std::make_shared<Runtime>(name, 1)),
        threaded(std::make_shared<Runtime>(name, 3)),
        portable(std::make_shared<Runtime>("portable", 1)) {}

  void expect(bool holds, const std::string& topic, const char* claim) {
    if (holds) return;
    passed = false;
    std::fprintf(stderr, "%s, %s: expected %s\n", single->kernels.name, topic.c_str(), claim);
  }

  SharedRuntime single, threaded, portable;
  bool passed = true;
};

bool starts_with_bits(const Floats& whole, const Floats& start) {
  return std::memcmp(whole.data(), start.data(), start.size() * sizeof(float)) == 0;
}

// The tolerance is a share of the largest expected value. A NaN is never close.
bool is_close(const Floats& actual, const Floats& expected, float tolerance) {
  float peak = 0;
  for (const float value : expected) peak = std::max(peak, std::abs(value));
  return std::equal(actual.begin(), actual.end(), expected.begin(), expected.end(),
                    [&](float a, float b) { return std::abs(a - b) <= tolerance * peak; });
}

Floats multiply(Runtime& runtime, const Matrix& matrix, const Floats& rows, int count) {
  Floats out(count * matrix.padded_outputs());
  runtime.workspace.reset();
  const Projection projection{&matrix, out.data()};
  project(runtime, rows.data(), count, {}, {&projection, 1});
  return out;
}

bool matches_fp64(const Floats& out, const Weights& weights, const Activations& rows) {
  const int stride = round_up(weights.outputs, kColumnStep), inputs = weights.inputs;
  for (int row = 0; row < kMostRows; ++row) {
    for (int output = 0; output < weights.outputs; ++output) {
      double sum = 0, size = 0;
      for (int i = 0, at = row * inputs; i < inputs; ++i, ++at) {
        const double input = rounds_inputs(weights.format) ? rows.rounded[at] : rows.values[at];
        const double term = input * weights.values[output * inputs + i] * weights.scale();
        sum += term;
        size += std::abs(term);
      }
      if (!(std::abs(out[row * stride + output] - sum) <= 1e-6 * size)) return false;
    }
  }
  return true;
}

Weights sample(const Subject& subject, const std::string& folder, Format format) {
  const FormatKernels& kernels = subject.single->kernels_for(format);
  if (rounds_inputs(format) && !kernels.scale_bytes) {
    return Weights(folder + "/" + kFormatNames[int(format)], format);
  }
  Random random;
  // The outputs end within a panel on every instruction set.
  return Weights(random, format, 77,
                 round_up(std::max(160, 2 * kernels.block_values), kernels.block_values), 15);
}

void check_products(Subject& subject, const Weights& weights) {
  const FormatKernels& kernels = subject.single->kernels_for(weights.format);
  const int inputs = weights.inputs;
  const std::string topic = std::string(kFormatNames[int(weights.format)]) + " products";
  Random random;
  const Activations rows(random, kMostRows * inputs, kernels.step_values);
  const Floats whole =
      multiply(*subject.single, weights.pack(*subject.single), rows.values, kMostRows);
  subject.expect(matches_fp64(whole, weights, rows), topic, "the FP64 result");

  bool same = true;
  for (const SharedRuntime& runtime : {subject.single, subject.threaded}) {
    const Matrix matrix = weights.pack(*runtime);
    for (const int count : {1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, kMostRows}) {
      same &= starts_with_bits(whole, multiply(*runtime, matrix, rows.values, count));
    }
  }
  subject.expect(same, topic, "the same bits for any rows and threads");

  Floats row(inputs), expected(weights.values.end() - inputs, weights.values.end());
  weights.pack(*subject.single)
      .unpack(*subject.single, weights.outputs - 1, 1 / weights.scale(), row.data());
  subject.expect(is_close(row, expected, 1e-6f), topic, "the last output's weights");
}

// Runs consecutive rows of one sequence through a block, in rounds of the given sizes.
Floats run_rounds(Block& block, Floats hidden, int position, const std::vector<int>& rounds) {
  int done = 0;
  for (const int rows : rounds) {
    const Span span{0, rows, position + done, 0};
    block.run(hidden.data() + done * block.width(), {&span, 1, rows});
    done += rows;
  }
  return hidden;
}

// `run(runtime, rounds)` builds a block afresh and returns its rows.
template <class Run>
void check_block(Subject& subject, const std::string& topic, const std::vector<int>& rounds,
                 float tolerance, const Run& run) {
  int rows = 0;
  for (const int size : rounds) rows += size;
  const Floats whole = run(subject.single, {rows});
  subject.expect(is_close(whole, run(subject.portable, {rows}), tolerance), topic,
                 "the portable set's result");
  subject.expect(starts_with_bits(whole, run(subject.single, rounds)) &&
                     starts_with_bits(whole, run(subject.threaded, rounds)),
                 topic, "the same bits for any rows and threads");
}

Norm random_norm(Random& random, int width) {
  Floats weight = random.values(width);
  for (float& value : weight) value = 1 + value / 4;
  return {weight, 1e-6f};
}

Floats run_attention(const SharedRuntime& runtime, CacheType type, int window,
                     const std::vector<int>& rounds) {
  // The rows lie on both sides of position 1,024, where a second segment of keys begins.
  constexpr int kContext = 1005, kPages = 33;
  constexpr int kWidth = 32, kHeadDim = 32, kKvHeads = 2, kHeads = 6;
  // Sums of such short numbers are exact, so every set rounds the same keys into its cache.
  constexpr int kPrecision = 6;
  Random random;
  const auto matrix = [&](int outputs, int inputs) {
    const Floats values = random.values(outputs * inputs, kPrecision);
    return Matrix(*runtime, Format::kFloat32, outputs, inputs,
                  reinterpret_cast<const uint8_t*>(values.data()), nullptr, 1);
  };
  const AttentionWeights weights{{},
                                 random_norm(random, kHeadDim),
                                 {},
                                 matrix(kHeads * kHeadDim, kWidth),
                                 matrix(kKvHeads * kHeadDim, kWidth),
                                 matrix(kKvHeads * kHeadDim, kWidth),
                                 matrix(kWidth, kHeads * kHeadDim),
                                 matrix(kHeads, kWidth)};
  int32_t table[kPages];
  for (int page = 0; page < kPages; ++page) table[page] = page * 7 % kPages;
  const bool fp8 = type == CacheType::kFp8;
  // The value scale makes some of the FP8 values subnormal.
  Attention attention(runtime, weights, {kHeadDim, window, true, 0.2f, 1},
                      std::make_shared<Rotary>(random.values(11), 1.0f),
                      {type, fp8 ? 0.5f : 1, fp8 ? 16.0f : 1, {kPages, table, 1, kPages}});
  const Span context{0, kContext, 0, 0};
  attention.write_context(random.values(kContext * kWidth, kPrecision).data(),
                          {&context, 1, kContext}, false);
  const int rows = kPages * kPageTokens - kContext;
  return run_rounds(attention, random.values(rows * kWidth, kPrecision), kContext, rounds);
}

void check_attention(Subject& subject, CacheType type, int window) {
  const char* names[] = {"BF16", "FP8", "int8"};
  const std::string topic =
      std::string(names[int(type)]) + " attention" + (window ? " in a window" : "");
  // Instruction sets round the weights of int8 values to seven or eight bits.
  check_block(subject, topic, {17, 5, 1, 2, 3, 4, 7, 1}, type == CacheType::kInt8 ? 1e-2f : 1e-5f,
              [&](const SharedRuntime& runtime, const std::vector<int>& rounds) {
                return run_attention(runtime, type, window, rounds);
              });
}

Floats run_delta_net(const SharedRuntime& runtime, const std::vector<int>& rounds) {
  constexpr int kWidth = 32, kHeadDim = 64, kKeyHeads = 2, kValueHeads = 6, kRows = 70;
  constexpr int kChannels = (2 * kKeyHeads + kValueHeads) * kHeadDim;
  Random random;
  const auto matrix = [&](int outputs, int inputs) {
    const Floats values = random.values(outputs * inputs);
    return Matrix(*runtime, Format::kFloat32, outputs, inputs,
                  reinterpret_cast<const uint8_t*>(values.data()), nullptr, 0.2f);
  };
  const DeltaWeights weights{random_norm(random, kWidth),
                             random_norm(random, kHeadDim),
                             matrix(kChannels, kWidth),
                             matrix(kValueHeads * kHeadDim, kWidth),
                             matrix(kValueHeads, kWidth),
                             matrix(kValueHeads, kWidth),
                             matrix(kWidth, kValueHeads * kHeadDim),
                             random.values(kDeltaTaps * kChannels),
                             Floats(kValueHeads, -0.05f),
                             random.values(kValueHeads)};
  const int32_t table[] = {0, 1, 0};
  DeltaNet net(runtime, weights, {kHeadDim, kKeyHeads, true, 7, 1}, {1, table, 1, 3});
  return run_rounds(net, random.values(kRows * kWidth), 0, rounds);
}

Floats run_feed_forward(const SharedRuntime& runtime, Format format,
                        const std::vector<int>& rounds) {
  constexpr int kExperts = 6, kRows = 64;
  const int block_values = runtime->kernels_for(format).block_values;
  const int width = std::max(64, block_values), inner = std::max(96, block_values);
  Random random;
  const auto matrix = [&](Format of, int outputs, int inputs) {
    return Weights(random, of, outputs, inputs).pack(*runtime);
  };
  const auto mlp = [&] {
    return Mlp{matrix(format, inner, width), matrix(format, inner, width),
               matrix(format, width, inner)};
  };
  std::vector<Mlp> experts;
  for (int expert = 0; expert < kExperts; ++expert) experts.push_back(mlp());
  const Mlp shared = mlp();
  const Router router{matrix(Format::kBfloat16, kExperts, width), {}, 2, false, true, 0, 1.5f};
  FeedForward block(runtime, random_norm(random, width), router, experts, shared, 1);
  return run_rounds(block, random.values(kRows * width), 0, rounds);
}

void check_feed_forward(Subject& subject, Format format) {
  // A difference in the last bit can move an int8 activation by a whole step.
  const float tolerance = rounds_inputs(format) ? 5e-3f : 1e-5f;
  check_block(subject, std::string(kFormatNames[int(format)]) + " experts",
              {1, 2, 3, 4, 5, 8, 16, 19}, tolerance,
              [&](const SharedRuntime& runtime, const std::vector<int>& rounds) {
                return run_feed_forward(runtime, format, rounds);
              });
}

struct Converted {
  Converted(Runtime& runtime, const FloatRows& source)
      : peak(peak_magnitude(runtime, source)),
        nibbles(source.rows * source.width / 2),
        nibble_scales(source.rows * source.width / 16),
        bytes(source.rows * source.width),
        byte_scales(source.rows * source.width / 32),
        five_bits(source.rows * source.width / 32 * 22),
        six_bits(source.rows * source.width / 256 * 210) {
    to_nvfp4(runtime, source, 6 * 448 / peak, nibbles.data(), nibble_scales.data());
    to_int8(runtime, source, bytes.data(), byte_scales.data());
    to_ggml(runtime, source, Format::kQ50, five_bits);
    const int long_rows = source.rows * source.width / 256;
    to_ggml(runtime, {source.format, source.values, long_rows, 256}, Format::kQ6K, six_bits);
  }

  bool operator==(const Converted&) const = default;

  float peak;
  std::vector<uint8_t> nibbles, nibble_scales;
  std::vector<int8_t> bytes;
  std::vector<uint16_t> byte_scales;
  std::vector<uint8_t> five_bits, six_bits;
};

void check_conversion(Subject& subject, Format format) {
  constexpr int kRows = 70, kWidth = 96;
  const std::string topic = std::string("conversion from ") + kFormatNames[int(format)];
  Random random;
  Weights weights(random, format, kRows, kWidth, 15);
  // Shuffling mixes the sizes within each block, so that every code is used.
  const int bytes = int(weights.codes.size()) / (kRows * kWidth);
  const auto value = [&](int index) { return weights.codes.data() + index * bytes; };
  for (int i = kRows * kWidth / 2; i > 0; --i) {
    std::swap_ranges(value(i), value(i + 1), value(random.bits(16) % i));
  }
  std::fill(value(0), value(32), 0);

  const FloatRows source{format, weights.codes.data(), kRows, kWidth};
  subject.expect(Converted(*subject.threaded, source) == Converted(*subject.portable, source),
                 topic, "the portable set's bytes");
  std::fill(value(101), value(102), 0xff);
  subject.expect(std::isnan(peak_magnitude(*subject.threaded, source)), topic, "a NaN to be seen");
}

void check_picks(Subject& subject) {
  constexpr int kTokens = 1003, kPicks = 48;
  Random random;
  Floats logits = random.values(kTokens);
  for (float& logit : logits) logit *= 6;
  logits[402] = logits[901] = 6;
  std::vector<int32_t> tokens(kTokens);
  for (int column = 0; column < kTokens; ++column) tokens[column] = column;
  std::vector<Pick> picks;
  for (int i = 0; i < kPicks; ++i) {
    picks.push_back({logits.data(),
                     i ? 0.3f + 0.02f * i : 0,
                     i % 2 ? 40 : 0,
                     i % 3 ? 1 : 0.8f,
                     i % 5 ? 0 : 0.1f,
                     i * uint64_t{0x9e3779b97f4a7c15},
                     {},
                     nullptr,
                     {}});
  }

  const auto actual = pick_tokens(*subject.threaded, picks, tokens, true);
  const auto expected = pick_tokens(*subject.portable, picks, tokens, true);
  const auto agree = [](const auto& a, const auto& b) {
    return a.first == b.first && std::abs(a.second - b.second) <= 1e-5f * b.second;
  };
  subject.expect(std::equal(actual.begin(), actual.end(), expected.begin(), agree), "picks",
                 "the portable set's tokens and probabilities");
  subject.expect(actual[0].first == 402, "picks", "the first of the largest logits");
  logits[518] = NAN;
  subject.expect(pick_tokens(*subject.single, picks, tokens, false)[0].first == -1, "picks",
                 "no token from a row with a NaN");
}

bool check_set(const std::string& name, const std::string& folder) {
  Subject subject(name);
  for (int index = 0; index < kFormats; ++index) {
    const Format format = Format(index);
    check_products(subject, sample(subject, folder, format));
    if (is_plain(format)) check_conversion(subject, format);
  }
  // One format for each way in which activations are encoded.
  for (const Format format :
       {Format::kNvfp4, Format::kInt8, Format::kAffineInt4, Format::kBfloat16}) {
    check_feed_forward(subject, format);
  }
  for (const CacheType type : {CacheType::kBfloat16, CacheType::kFp8, CacheType::kInt8}) {
    for (const int window : {0, 150}) check_attention(subject, type, window);
  }
  check_block(subject, "the delta net", {17, 5, 1, 2, 3, 4, 7, 1, 30}, 1e-4f, run_delta_net);
  check_picks(subject);
  return subject.passed;
}

}  // namespace
}  // namespace leadout

int main(int count, char** arguments) {
  if (count != 2) return 2;
  bool all_passed = true;
  for (const std::string& name : leadout::supported_kernels()) {
    const bool passed = leadout::check_set(name, arguments[1]);
    std::printf("%s: %s\n", name.c_str(), passed ? "ok" : "FAILED");
    all_passed &= passed;
  }
  return all_passed ? 0 : 1;
}
