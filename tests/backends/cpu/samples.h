// Seeded weights and rows, with the numbers that their bytes stand for. Nothing here uses a kernel.
#pragma once

#include <cmath>
#include <fstream>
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
      add_row(random, 14 - row % octaves);
    }
  }

  // From a file of the outputs, the inputs, the weights in a grid's entry, and then lists that
  // start with their length: the codebook's levels, its grid, the blocks, and their values as
  // floats.
  Weights(const std::string& path, Format format) : format(format) {
    std::ifstream file(path, std::ios::binary);
    file.exceptions(std::ios::failbit);
    const auto number = [&] {
      int32_t value;
      file.read(reinterpret_cast<char*>(&value), sizeof value);
      return value;
    };
    const auto fill = [&](auto& list) {
      list.resize(number());
      file.read(reinterpret_cast<char*>(list.data()), list.size() * sizeof list[0]);
    };
    outputs = number(), inputs = number(), entry_values = number();
    std::vector<float> floats;
    fill(levels), fill(grid), fill(codes), fill(floats);
    values.assign(floats.begin(), floats.end());
  }

  // It brings the weights near 1.
  float scale() const {
    switch (format) {
      case Format::kNvfp4:
        return 7e-4f;
      case Format::kInt4:
      case Format::kAffineInt4:
        return 0.1f;
      case Format::kInt8:
      case Format::kAffineInt8:
        return 7e-3f;
      case Format::kFp8By32:
      case Format::kFp8By128:
        return 3e-3f;
      default:
        return affine_bits() ? 1.6f / float(1 << affine_bits()) : 0.7f;
    }
  }

  Matrix pack(Runtime& runtime) const {
    if (!levels.empty()) runtime.set_codebook(format, levels, grid, entry_values);
    return Matrix(runtime, format, outputs, inputs, codes.data(), scales.data(), scale());
  }

  Format format;
  int outputs, inputs;
  std::vector<uint8_t> codes, scales, grid;
  std::vector<int8_t> levels;
  int entry_values = 0;
  std::vector<double> values;  // before `scale()`

 private:
  void add_row(Random& random, int exponent) {
    switch (format) {
      case Format::kNvfp4:
        return add_nvfp4_row(random, exponent);
      case Format::kInt4:
        return add_integer_row(random, exponent, 4, 32, false);
      case Format::kInt8:
        return add_integer_row(random, exponent, 8, 32, false);
      case Format::kAffineInt4:
        return add_integer_row(random, exponent, 4, 32, true);
      case Format::kAffineInt8:
        return add_integer_row(random, exponent, 8, 16, true);
      case Format::kFp8By32:
        return add_fp8_row(random, exponent, 32);
      case Format::kFp8By128:
        return add_fp8_row(random, exponent, 128);
      default:
        return affine_bits() ? add_affine_row(random, exponent)
                             : add_floating_row(random, exponent);
    }
  }

  std::vector<uint8_t> add_codes(Random& random, int count) {
    for (int i = 0; i < count; ++i) codes.push_back(uint8_t(random.bits(8)));
    return {codes.end() - count, codes.end()};
  }

  double add_single(Random& random, int exponent) {
    return kSingle.append(random, random.bits(1), exponent + 112, scales);
  }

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

  void add_integer_row(Random& random, int exponent, int bits, int block, bool affine) {
    for (int first = 0; first < inputs; first += block) {
      const double step = affine ? add_single(random, exponent)
                                 : kHalf.append(random, random.bits(1), exponent, scales);
      const double offset = affine ? add_single(random, exponent + 2) : 0;
      for (const uint8_t byte : add_codes(random, block * bits / 8)) {
        values.push_back(step * (bits == 8 ? int8_t(byte) : byte % 16 - 8) + offset);
        if (bits == 4) values.push_back(step * (byte / 16 - 8) + offset);
      }
    }
  }

  // From a name such as OFFSET4_BY_64. It is 0 for any other.
  int affine_bits() const {
    const std::string name = kFormatNames[int(format)];
    const bool is_affine = has_zero_points(format) || name.starts_with("OFFSET");
    return is_affine ? name[name.find("_BY_") - 1] - '0' : 0;
  }

  void add_affine_row(Random& random, int exponent) {
    const std::string name = kFormatNames[int(format)];
    const int bits = affine_bits(), group = std::stoi(name.substr(name.rfind('_') + 1));
    for (int first = 0; first < inputs; first += group) {
      const double step = kHalf.append(random, random.bits(1), exponent, scales);
      const double offset = has_zero_points(format)
                                ? step * kHalf.append(random, true, 13 + bits, scales)
                                : kHalf.append(random, random.bits(1), exponent + bits - 1, scales);
      const std::vector<uint8_t> stream = add_codes(random, group * bits / 8);
      for (int at = 0; at < group * bits; at += bits) {
        int code = 0;
        for (int bit = at; bit < at + bits; ++bit)
          code |= (stream[bit / 8] >> bit % 8 & 1) << (bit - at);
        values.push_back(step * code + offset);
      }
    }
  }

  void add_fp8_row(Random& random, int exponent, int block) {
    for (int first = 0; first < inputs; first += block) {
      const double step = add_single(random, exponent);
      for (int i = 0; i < block; ++i) {
        const bool negative = random.bits(1);
        values.push_back(step * kE4m3.append(random, negative, random.bits(8) % 15, codes));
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
