// PTX's number formats. A register holds 64 bits, and each reader takes as many as its type has.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

using Bits = uint64_t;

struct IntegerType {
  int width;
  bool is_signed;

  // Sign- or zero-extended.
  Bits read(Bits bits) const {
    const Bits sign = Bits{is_signed} << (width - 1);
    return ((bits & ~Bits{0} >> (64 - width)) ^ sign) - sign;
  }
  // Maps values to unsigned ones of the same order.
  Bits rank(Bits bits) const {
    return read(bits) ^ Bits { is_signed } << 63;
  }
};

struct F32 {
  static constexpr int kWidth = 32;
  static float read(Bits bits) { return std::bit_cast<float>(uint32_t(bits)); }
  static Bits write(float value) {
    return std::isnan(value) ? 0x7fffffff : std::bit_cast<uint32_t>(value);
  }
};

// FP32 under `.ftz`, which takes subnormal numbers for zero.
struct F32Flushed {
  static constexpr int kWidth = 32;
  static Bits flush(Bits bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }
  static float read(Bits bits) { return F32::read(flush(bits)); }
  static Bits write(float value) { return flush(F32::write(value)); }
};

struct F64 {
  static constexpr int kWidth = 64;
  static double read(Bits bits) { return std::bit_cast<double>(bits); }
  static Bits write(double value) { return std::bit_cast<Bits>(value); }
};

// Drops `count` low bits, rounding to the nearest and a tie to even.
inline uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

struct BF16 {
  static constexpr int kWidth = 16;
  static float read(Bits bits) { return F32::read(bits << 16); }
  static Bits write(float value) {
    return std::isnan(value) ? 0x7fff : round_off(std::bit_cast<uint32_t>(value), 16);
  }
};

// A format with a shorter exponent than FP32's. What overflows becomes the code `kLargest`.
template <int kExponent, int kMantissa, uint32_t kLargest, bool kHasInfinity>
struct ShortFloat {
  static constexpr int kWidth = 1 + kExponent + kMantissa;
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr uint32_t kNan = (1u << (kWidth - 1)) - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << kMantissa;
  static constexpr float kSubnormalStep = 1.0f / (1 << (kBias - 1 + kMantissa));

  static float read(Bits bits) {
    const uint32_t code = bits & kNan;
    float size = std::bit_cast<float>((code + kRebias) << (23 - kMantissa));
    if (code < 1 << kMantissa) size = int(code) * kSubnormalStep;
    if (code > kLargest) size = NAN;
    if (kHasInfinity && code == kLargest) size = INFINITY;
    return bits >> (kWidth - 1) & 1 ? -size : size;
  }
  static Bits write(float value) {
    if (std::isnan(value)) return kNan;
    const float size = std::abs(value);
    const uint32_t code = size < kSubnormalStep * (1 << kMantissa)
                              ? uint32_t(std::nearbyint(size / kSubnormalStep))
                              : round_off(std::bit_cast<uint32_t>(size), 23 - kMantissa) - kRebias;
    return std::min(code, kLargest) | uint32_t(std::signbit(value)) << (kWidth - 1);
  }
};

using F16 = ShortFloat<5, 10, 0x7c00, true>;
using E4M3 = ShortFloat<4, 3, 0x7e, false>;
using E2M1 = ShortFloat<2, 1, 0x7, false>;
