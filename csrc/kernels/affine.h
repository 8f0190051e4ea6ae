// Groups of 32, 64 or 128 unsigned codes under an FP16 scale and an FP16 offset. A weight is
// scale * code + offset, or with the codebook's `has_zero_points`, scale * (code + offset).
//
// A checkpoint has a row's codes as one stream of bits, the lowest first.

template <int kBits, int kGroup>
struct AffineGroup {
  // Whole bytes are multiplied as signed ones, and their offset makes up for that.
  static constexpr int kCentre = kBits == 8 ? 128 : 0;
  // The other widths are rarer, so little of them is unrolled.
  using Inputs =
      IntegerInputs<32, kCentre ? kByteBias : 0, Scaling::kShortWithOffsets, kBits == 4 ? 4 : 1>;
  using StepCodes = Planes<kBits, Inputs::kVectors>;
  static constexpr int kSteps = kGroup / Inputs::kValues, kWords = kGroup * kBits / 32;
  static constexpr int kCodeBytes = 4 * kWords, kScaleBytes = 4;
  static constexpr int kLargest = (1 << kBits) - 1;
  static constexpr float kUnit = 1;

  static LEADOUT_INLINE void pack(SourceRows codes, SourceRows scales, uint8_t* to) {
    interleave<uint16_t, 2>(scales, to);
    Words words[kWords] = {};
    interleave<uint32_t, kWords>(codes, words);
    for (int step = 0; step < kSteps; ++step) {
      StepCodes::write([&](int i) { return four_codes(words + step * kBits, i); }, 1,
                       to + kVectorBytes + step * StepCodes::kGroupBytes);
    }
  }

  LEADOUT_INLINE void open(const uint8_t* at, const Codebook& codebook) {
    block = at;
    LEADOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint8_t* from = block + half * kHalfBytes<AffineGroup>;
      const Floats scale = load_halves(from), offset = load_halves(from + 2 * kLanes);
      group.scales[half] = scale;
      group.offsets[half] = codebook.has_zero_points ? scale * offset : offset;
      if constexpr (kCentre) group.offsets[half] += scale * float(kCentre);
    }
  }

  LEADOUT_INLINE void read(int step, int half, Ints (&codes)[Inputs::kVectors]) const {
    StepCodes::read(block + half * kHalfBytes<AffineGroup> + kVectorBytes, step, codes);
  }

  LEADOUT_INLINE const StepScales& scales(int) const { return group; }

 private:
  // Those of a step's inputs 4i to 4i + 3, a byte each.
  static LEADOUT_INLINE Words four_codes(const Words* words, int i) {
    if constexpr (kBits == 8) {
      return words[i] ^ uint32_t(kCentre ^ kByteBias) * 0x01010101;
    } else {
      const int word = 4 * i * kBits / 32, shift = 4 * i * kBits % 32;
      Words bits = words[word] >> shift, codes = {};
      if (shift + 4 * kBits > 32) bits |= words[word + 1] << (32 - shift);
      LEADOUT_UNROLL
      for (int byte = 0; byte < 4; ++byte) codes |= (bits >> byte * kBits & kLargest) << 8 * byte;
      return codes;
    }
  }

  const uint8_t* block;
  StepScales group;
};

template <int kBits>
struct Affine {
  using By32 = Integer<AffineGroup<kBits, 32>>;
  using By64 = Integer<AffineGroup<kBits, 64>>;
  using By128 = Integer<AffineGroup<kBits, 128>>;
};
