// Element-wise work on one row.

constexpr float kLog2E = 1.44269504f;

// Exactly 1 at 0, and exactly 0 below -87, so that a masked key changes nothing. A NaN stays
// one, because `larger` and `smaller` give their second operand for it.
LEADOUT_INLINE Floats exponential(Floats x) {
  const Floats bounded = smaller(splat(88.0f), larger(splat(-87.0f), x));
  const Floats shifted = fused(bounded, splat(kLog2E), splat(kIntegerBase));
  const Floats whole = shifted - kIntegerBase;
  Floats rest = fused(whole, splat(-0.693359375f), bounded);
  rest = fused(whole, splat(2.12194440e-4f), rest);
  Floats series = splat(1.0f / 720);
  series = fused(series, rest, splat(1.0f / 120));
  series = fused(series, rest, splat(1.0f / 24));
  series = fused(series, rest, splat(1.0f / 6));
  series = fused(series, rest, splat(0.5f));
  series = fused(series, rest, splat(1.0f));
  series = fused(series, rest, splat(1.0f));
  const Floats power = Floats((Words(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

void widen(Format format, const uint8_t* values, int count, float* out) {
  if (format == Format::kFloat32) {
    __builtin_memcpy(out, values, size_t(count) * 4);
  } else if (format == Format::kFloat16) {
    for (int i = 0; i < count; i += kLanes) store(out + i, load_halves(values + 2 * i));
  } else {
    for (int i = 0; i < count; ++i) store(out + i, uint32_t(load<uint16_t>(values + 2 * i)) << 16);
  }
}

void normalize(const float* values, const float* weight, float epsilon, int count, float* out) {
  Floats even = {}, odd = {};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Floats a = load<Floats>(values + i), b = load<Floats>(values + i + kLanes);
    even = fused(a, a, even);
    odd = fused(b, b, odd);
  }
  const float squares = sum_lanes(even + odd);
  // A sum that has overflowed would give a row of zeros, which looks sound.
  const float scale = __builtin_isfinite(squares)
                          ? 1.0f / __builtin_sqrtf(squares / count + epsilon)
                          : __builtin_nanf("");
  for (int i = 0; i < count; i += kLanes) {
    store(out + i, load<Floats>(values + i) * scale * load<Floats>(weight + i));
  }
}

void rotate(float* values, const float* __restrict cosines, const float* __restrict sines,
            int pairs) {
  float* __restrict low = values;
  float* __restrict high = values + pairs;
  for (int i = 0; i < pairs; ++i) {
    const float a = low[i], b = high[i];
    low[i] = a * cosines[i] - b * sines[i];
    high[i] = b * cosines[i] + a * sines[i];
  }
}

void swiglu(float* gate, const float* up, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(gate + i);
    store(gate + i, x / (1.0f + exponential(-x)) * load<Floats>(up + i));
  }
}

void gate_by_sigmoid(float* values, const float* gates, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(values + i, load<Floats>(values + i) / (1.0f + exponential(-load<Floats>(gates + i))));
  }
}

// Magnitudes order as their bits do, and a NaN's bits are the largest, so it is not lost.
LEADOUT_INLINE float peak_of(const float* values, int count) {
  Ints peak = {};
  for (int i = 0; i < count; i += kLanes) peak = larger(peak, load<Ints>(values + i) & 0x7fffffff);
  return bits_as<float>(max_lanes(peak));
}

float peak_magnitude(const float* values, int count) { return peak_of(values, count); }
