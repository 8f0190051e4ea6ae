// Seeded weights and rows, with the numbers that their bytes stand for. Nothing here uses a kernel.
#pragma once

#include <cmath>
#include <vector>

#include "matrix.h"

namespace leadout {

// The standard distributions differ between libraries; this gives every platform the same cases.
class Random {
 public:
  uint32_t bits(int count) {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return uint32_t(state_ >> (64 - count));
  }

  // Multiples of 2^(1 - precision) in [-1, 1).
  float uniform(int precision = 24) {
    return std::ldexp(float(bits(precision)), 1 - precision) - 1;
  }

  std::vector<float> values(int count, int precision = 24) {
    std::vector<float> drawn(count);
    for (float& value : drawn) value = uniform(precision);
    return drawn;
  }

 private:
  uint64_t state_ = 1;
};

struct FloatLayout {
  int bytes, mantissa_bits, bias;

  // Appends a number with a random mantissa, and returns its value.
  double append(Random& random, bool negative, int exponent, std::vector<uint8_t>& to) const {
    const uint32_t mantissa = random.bits(mantissa_bits);
    const uint32_t code =
        uint32_t(negative) << (8 * bytes - 1) | exponent << mantissa_bits | mantissa;
    for (int byte = 0; byte < bytes; ++byte) to.push_back(uint8_t(code >> 8 * byte));
    const double size = exponent ? mantissa + (1 << mantissa_bits) : 2 * mantissa;
    return std::ldexp(negative ? -size : size, exponent - bias - mantissa_bits);
  }
};

constexpr FloatLayout kE4m3{1, 3, 7}, kHalf{2, 10, 15}, kBfloat{2, 7, 127}, kSingle{4, 23, 127};

// Row r is about 2^-(r % octaves) in size. Fifteen octaves reach the subnormals of E4M3 and FP16.
struct Weights {
  Weights(Random& random, Format format, int outputs, int inputs, int octaves = 1)
      : format(format), outputs(outputs), inputs(inputs) {
    for (int row = 0; row < outputs; ++row) {
      const int exponent = 14 - row % octaves;
      if (format == Format::kNvfp4) {
        add_nvfp4_row(random, exponent);
      } else if (format == Format::kInt8) {
        add_int8_row(random, exponent);
      } else {
        add_floating_row(random, exponent);
      }
    }
  }

  float scale() const {
    return format == Format::kNvfp4 ? 0.0007f : format == Format::kInt8 ? 0.007f : 0.7f;
  }

  Matrix pack(Runtime& runtime) const {
    return Matrix(runtime, format, outputs, inputs, codes.data(), scales.data(), scale());
  }

  Format format;
  int outputs, inputs;
  std::vector<uint8_t> codes, scales;
  std::vector<double> values;  // before `scale()`

 private:
  void add_nvfp4_row(Random& random, int exponent) {
    constexpr double kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    for (int block = 0; block < inputs / 16; ++block) {
      const double step = kE4m3.append(random, false, exponent, scales);
      for (int i = 0; i < 8; ++i) {
        codes.push_back(uint8_t(random.bits(8)));
        for (const int code : {codes.back() & 15, codes.back() >> 4}) {
          values.push_back((code & 8 ? -step : step) * kE2m1[code & 7]);
        }
      }
    }
  }

  void add_int8_row(Random& random, int exponent) {
    for (int block = 0; block < inputs / 32; ++block) {
      const double step = kHalf.append(random, false, exponent, scales);
      for (int i = 0; i < 32; ++i) {
        codes.push_back(uint8_t(random.bits(8)));
        values.push_back(step * int8_t(codes.back()));
      }
    }
  }

  void add_floating_row(Random& random, int exponent) {
    const FloatLayout& layout = format == Format::kFloat16    ? kHalf
                                : format == Format::kBfloat16 ? kBfloat
                                                              : kSingle;
    for (int i = 0; i < inputs; ++i) {
      values.push_back(layout.append(random, random.bits(1), exponent + layout.bias - 15, codes));
    }
  }
};

// Rows whose rounding to int8 is known: each block's peak is 127 steps, and no value is near a tie.
struct Activations {
  Activations(Random& random, int count, int block_values) {
    for (int block = 0; block < count / block_values; ++block) {
      const double step = (1.5 + random.uniform()) / 127;
      const int peak = random.bits(8) % block_values;
      for (int i = 0; i < block_values; ++i) {
        const int code = i == peak ? (block % 2 ? 127 : -127) : int(126 * random.uniform());
        values.push_back(float(step * (code + (i == peak ? 0 : 0.4 * random.uniform()))));
        rounded.push_back(step * code);
      }
    }
  }

  std::vector<float> values;
  std::vector<double> rounded;
};

}  // namespace leadout
