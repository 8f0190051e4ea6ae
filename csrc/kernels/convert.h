// Quantising a row of weights. The bytes equal those of leadout.checkpoints.quantize.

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
