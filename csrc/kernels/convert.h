// Quantising a row of weights. The bytes equal those of leadout.quant.

// Magnitudes of the source's own precision, in which compressed-tensors keeps its statistics.
LEADOUT_INLINE float round_like(Format source, float size) {
  if (source == Format::kBfloat16) return bits_as<float>(uint32_t(to_bfloat(size)) << 16);
  return source == Format::kFloat16 ? half_to_float(to_half(size)) : size;
}

void to_nvfp4(float* values, int count, Format source, float global_scale, uint8_t* codes,
              uint8_t* scales) {
  constexpr uint8_t kOneEighth = 0x20;
  for (int block = 0; block < count / 16; ++block) {
    const float step = round_like(source, peak_of(values + block * 16, 16) / 6);
    const uint8_t scale = to_e4m3(global_scale * step);
    scales[block] = scale ? scale : kOneEighth;
  }
  for (int i = 0; i < count; i += kLanes) {
    const float divisor = half_to_float(scales[i / 16] << 7) * kE4m3Unit / global_scale;
    const Floats scaled = load<Floats>(values + i) / divisor, size = magnitude(scaled);
    // A true comparison is -1. Ties go to the even code.
    const Ints code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                      (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
    store(values + i, ((scaled < 0.0f) & 8) - code);
  }
  for (int i = 0; i < count / 2; ++i) {
    const uint64_t pair = load<uint64_t>(values + 2 * i);
    codes[i] = pair | pair >> 28;
  }
}

void to_int8(float* values, int count, int8_t* codes, uint16_t* scales) {
  for (int first = 0; first < count; first += 32) {
    const uint16_t scale = scales[first / 32] = to_half(peak_of(values + first, 32) / 127);
    const float divisor = scale ? half_to_float(scale) : 1.0f;
    for (int i = first; i < first + 32; i += kLanes) {
      const Floats scaled = load<Floats>(values + i) / divisor;
      const Floats rounded = larger(smaller(scaled, splat(127.0f)), splat(-127.0f)) + kIntegerBase;
      store_narrow(codes + i, Ints(rounded));
    }
  }
}

// Runs of weights that share a scale, a run in each lane. A weight is scale * (code - kBias).
template <int kValues, int kBias>
struct Runs {
  Runs(const float* values, int count) {
    interleave<float, kValues>({reinterpret_cast<const uint8_t*>(values), 4 * kValues, count}, x);
  }

  // The lowest code has no opposite, so the largest magnitude gets it, whatever its sign.
  LEADOUT_INLINE Floats plain_scales() const {
    Floats low = x[0], high = x[0];
    for (const Floats& each : x) low = smaller(low, each), high = larger(high, each);
    return (high >= -low ? high : low) * (-1.0f / kBias);
  }

  // Of some multiples of `plain`, as `snap` rounds them, the first with the least squared error.
  template <class Snap>
  LEADOUT_INLINE Floats search(Floats plain, float unit, const Snap& snap) const {
    Floats best = snap(plain), least = splat(__builtin_inff());
    LEADOUT_KEEP_LOOP
    for (int stretch = 62; stretch < 76; ++stretch) {
      const Floats tried = snap(plain * (stretch / 64.0f)), scale = tried * unit;
      const Floats inverse = inverse_of(scale);
      Floats error = {};
      for (const Floats& each : x) {
        const Floats rest = each - (level(each * inverse) - kIntegerBase) * scale;
        error += rest * rest;
      }
      best = error < least ? tried : best;
      least = error < least ? error : least;
    }
    return best;
  }

  static LEADOUT_INLINE void encode(const float* values, float scale, uint8_t* codes) {
    const Floats inverse = inverse_of(splat(scale));
    for (int i = 0; i < kValues; i += kLanes) {
      store_narrow(reinterpret_cast<int8_t*>(codes + i),
                   Ints(level(load<Floats>(values + i) * inverse)) + kBias);
    }
  }

 private:
  static LEADOUT_INLINE Floats inverse_of(Floats scale) {
    return magnitude(scale) < 0x1p-24f ? Floats{} : 1.0f / scale;
  }

  static LEADOUT_INLINE Floats level(Floats scaled) {
    return larger(smaller(scaled, splat(kBias - 1.0f)), splat(float(-kBias))) + kIntegerBase;
  }

  Floats x[kValues] = {};
};

void to_q5_0(const float* values, int count, uint8_t* blocks) {
  for (int left = count / 32; left > 0; left -= kLanes) {
    const Runs<32, 16> runs(values, smaller(left, kLanes));
    const Floats scales = runs.search(runs.plain_scales(), 1, [](Floats scale) { return scale; });
    for (int lane = 0; lane < smaller(left, kLanes); ++lane, values += 32, blocks += 22) {
      const uint16_t scale = to_half(__builtin_fabsf(scales[lane])) | (scales[lane] < 0) << 15;
      uint8_t codes[32];
      runs.encode(values, half_to_float(scale), codes);
      uint32_t fifths = 0;
      // The product gathers a bit of each of eight bytes in the highest one.
      for (int i = 0; i < 32; i += 8) {
        fifths |= ((load<uint64_t>(codes + i) >> 4 & 0x0101010101010101) * 0x0102040810204080 >> 56)
                  << i;
      }
      store(blocks, scale);
      store(blocks + 2, fifths);
      for (int i = 0; i < 16; ++i) blocks[6 + i] = (codes[i] & 15) | codes[16 + i] << 4;
    }
  }
}

void to_q6_k(const float* values, int count, uint8_t* blocks) {
  for (; count > 0; count -= 256, values += 256, blocks += 210) {
    // The largest plain step is 112, which leaves room to stretch. Rounded up, it is never zero.
    const uint16_t stored = to_half(smaller(peak_of(values, 256) / (32 * 112), 65000.0f)) + 1;
    const float factor = half_to_float(stored);
    uint8_t codes[256];
    for (int first = 0; first < 16; first += kLanes) {
      const Runs<16, 32> runs(values + 16 * first, kLanes);
      const Floats steps = runs.search(runs.plain_scales() / factor, factor, [](Floats step) {
        return larger(smaller(step, splat(127.0f)), splat(-127.0f)) + kIntegerBase - kIntegerBase;
      });
      for (int lane = 0, run = first; lane < kLanes; ++lane, ++run) {
        blocks[192 + run] = int8_t(steps[lane]);
        runs.encode(values + 16 * run, steps[lane] * factor, codes + 16 * run);
      }
    }
    for (int half = 0; half < 2; ++half) {
      const uint8_t* own = codes + 128 * half;
      for (int i = 0; i < 64; ++i) blocks[64 * half + i] = (own[i] & 15) | own[64 + i] << 4;
      for (int i = 0; i < 32; ++i) {
        blocks[128 + 32 * half + i] = own[i] >> 4 | own[32 + i] >> 4 << 2 | own[64 + i] >> 4 << 4 |
                                      own[96 + i] >> 4 << 6;
      }
    }
    store(blocks + 208, stored);
  }
}
