// ggml's types that have a code for each weight, in as many bytes as the file has.
//
// A block is 32 weights under one scale, or 256 under an FP16 scale with a small integer scale for
// each step. The scales stay as they are in the file. The codes are regrouped, so that a step's lie
// together. A layout is a class with these members:
//
//   Inputs, kUnit             as in a format
//   kBlockValues, kBits       the codes in a block, and the bits of one
//   kHeadBytes                of its scales
//   pack_head(block, to)      interleaves those, and returns where the file's codes start
//   code(words, i)            the codes of inputs 4i to 4i + 3, from the file's words
//   read_head(from, half, steps)
//   levels(codebook)          only where a code stands for a table's entry, with kLargest

// Codes of 2 to 8 bits: each step's low two, four or eight bits, then any higher ones.
template <int kBits, int kVectors>
struct Planes {
  static constexpr int kLowBits = kBits < 4 ? 2 : kBits < 8 ? 4 : 8, kHighBits = kBits - kLowBits;
  static constexpr int kPerByte = 8 / kLowBits, kLowVectors = kVectors / kPerByte;
  // So many steps fill a vector of high bits, or one step fills so many.
  static constexpr int kStepHighBits = kHighBits * kVectors, kHighVectors = (kStepHighBits + 7) / 8;
  static constexpr int kSharing = kStepHighBits % 8 ? 8 / kStepHighBits : 1;
  static constexpr int kGroupBytes = (kSharing * kLowVectors + kHighVectors) * kVectorBytes;

  template <class Code>
  static LEADOUT_INLINE void write(const Code& code, int steps, uint8_t* to) {
    constexpr int kCount = kSharing * kVectors;
    for (int group = 0; group < steps / kSharing; ++group, to += kGroupBytes) {
      Words planes[kGroupBytes / kVectorBytes] = {};
      for (int i = 0; i < kCount; ++i) {
        const Words whole = code(group * kCount + i);
        planes[i / kPerByte] |= (whole & each_byte(kLowBits)) << (i % kPerByte * kLowBits);
        if constexpr (kHighBits > 0) {
          planes[kSharing * kLowVectors + i * kHighBits / 8] |=
              (whole >> kLowBits & each_byte(kHighBits)) << (i * kHighBits % 8);
        }
      }
      __builtin_memcpy(to, planes, kGroupBytes);
    }
  }

  static LEADOUT_INLINE void read(const uint8_t* from, unsigned step, Ints (&codes)[kVectors]) {
    from += step / kSharing * kGroupBytes;
    const uint8_t* low = from + step % kSharing * kLowVectors * kVectorBytes;
    LEADOUT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Words plane = load<Words>(low + i / kPerByte * kVectorBytes);
      codes[i] = Ints(plane >> (i % kPerByte * kLowBits) & each_byte(kLowBits));
    }
    if constexpr (kHighBits > 0) {
      from += kSharing * kLowVectors * kVectorBytes;
      LEADOUT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const Words high = load<Words>(from + i * kHighBits / 8 * kVectorBytes) >>
                           (step % kSharing * kStepHighBits);
        const int at = i * kHighBits % 8;
        const Words moved = at < kLowBits ? high << (kLowBits - at) : high >> (at - kLowBits);
        codes[i] |= Ints(moved & each_byte(kHighBits) << kLowBits);
      }
    }
  }

  static constexpr uint32_t each_byte(int bits) { return ((1u << bits) - 1) * 0x01010101; }
};

// The head of scales, then the planes.
template <class Layout>
struct GgmlBlock {
  using Inputs = typename Layout::Inputs;
  using StepCodes = Planes<Layout::kBits, Inputs::kVectors>;
  static constexpr bool kHasLevels = requires(Codebook codebook) { Layout::levels(codebook); };
  static constexpr int kSteps = Layout::kBlockValues / Inputs::kValues;
  static constexpr int kWords = Layout::kBlockValues * Layout::kBits / 32;
  static constexpr int kCodeBytes = Layout::kHeadBytes + 4 * kWords;
  static constexpr int kScaleBytes = 0;
  static constexpr int kLargest = Layout::kLargest;
  static constexpr float kUnit = Layout::kUnit;

  static LEADOUT_INLINE void pack(SourceRows block, SourceRows, uint8_t* to) {
    Words words[kWords] = {};
    interleave<uint32_t, kWords>(Layout::pack_head(block, to), words);
    StepCodes::write([&](int i) { return Layout::code(words, i); }, kSteps,
                     to + Layout::kHeadBytes * kLanes);
  }

  LEADOUT_INLINE void open(const uint8_t* at, const Codebook& codebook) {
    block = at;
    if constexpr (kHasLevels) levels = Layout::levels(codebook);
    kSteps > 1 ? read_long_heads() : read_heads();
  }

  LEADOUT_INLINE void read(int step, int half, Ints (&codes)[Inputs::kVectors]) const {
    StepCodes::read(block + half * kHalfBytes<GgmlBlock> + Layout::kHeadBytes * kLanes, step,
                    codes);
    if constexpr (kHasLevels) {
      LEADOUT_UNROLL
      for (Ints& code : codes) code = decode_nibbles(levels, Words(code));
    }
  }

  LEADOUT_INLINE const StepScales& scales(int step) const { return steps[kSteps > 1 ? step : 0]; }

 private:
  LEADOUT_INLINE void read_heads() {
    for (int half = 0; half < 2; ++half) {
      Layout::read_head(block + half * kHalfBytes<GgmlBlock>, half, steps);
    }
  }

  // Not inlined, so that all the tile heights share it.
  __attribute__((noinline)) void read_long_heads() { read_heads(); }

  const uint8_t* block;
  Levels levels;
  StepScales steps[kSteps];
};

template <class Layout>
using Ggml = Integer<GgmlBlock<Layout>>;

template <int kValues, int kCodeBits, int kScaleBytes>
struct Sizes {
  static constexpr int kBlockValues = kValues, kBits = kCodeBits, kHeadBytes = kScaleBytes;
  static constexpr int kLargest = (1 << kBits) - 1;
  static constexpr float kUnit = 1;
};

LEADOUT_INLINE Floats signed_byte(Words bytes, int index) {
  return __builtin_convertvector(Ints(bytes << (24 - 8 * index)) >> 24, Floats);
}

LEADOUT_INLINE Floats as_floats(Words numbers) {
  return __builtin_convertvector(Ints(numbers), Floats);
}

// Each 32 weights have 16 bytes, with the first half in the low nibbles.
LEADOUT_INLINE Words split_nibbles(const Words* words, int i) {
  return words[i / 8 * 4 + i % 4] >> (i / 4 % 2 * 4) & 0x0f0f0f0f;
}

// Each 128 weights have 32 bytes, with the first quarter in the lowest pairs of bits.
LEADOUT_INLINE Words split_pairs(const Words* words, int i) {
  return words[i / 32 * 8 + i % 8] >> (i / 8 % 4 * 2) & 0x03030303;
}

// The 256 weights have 32 bytes, with the first eighth in the lowest bits.
LEADOUT_INLINE Words split_bits(const Words* words, int i) {
  return words[i % 8] >> (i / 8) & 0x01010101;
}

// In the file: FP16 d, perhaps FP16 m, for five bits a word of the fifth ones, and the nibbles.
// A weight is d * code + m, or without m, d * (code - 16).
template <int kBits, bool kMinimum>
struct Short : Sizes<32, kBits, 2 + 2 * kMinimum> {
  // Those with a minimum are rare, so little of them is unrolled.
  using Inputs =
      IntegerInputs<32, kMinimum ? 0 : 16, kMinimum ? Scaling::kShortWithOffsets : Scaling::kShort,
                    kMinimum ? 1 : 4>;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint16_t, 1 + kMinimum>(block, to);
    return block.skip(Short::kHeadBytes);
  }

  static LEADOUT_INLINE Words code(const Words* words, int i) {
    if constexpr (kBits == 4) return split_nibbles(words, i);
    // The product spreads four bits over as many bytes.
    return split_nibbles(words + 1, i) | ((words[0] >> 4 * i & 15) * 0x00204081 & 0x01010101) << 4;
  }

  static LEADOUT_INLINE void read_head(const uint8_t* from, int half, StepScales (&steps)[1]) {
    steps[0].scales[half] = load_halves(from);
    if constexpr (kMinimum) steps[0].offsets[half] = load_halves(from + 2 * kLanes);
  }
};

using Q41 = Short<4, true>;
using Q50 = Short<5, false>;
using Q51 = Short<5, true>;

// In the file: FP16 d and the nibbles. A weight is d * its code's level.
struct Iq4Nl : Short<4, false> {
  using Inputs = IntegerInputs<32, kByteBias, Scaling::kShort>;
  static constexpr int kLargest = kAnyByte;

  static LEADOUT_INLINE Levels levels(const Codebook& codebook) {
    return biased(codebook.levels, kByteBias);
  }
};

// In the file: a byte e and the nibbles. A weight is 2^(e - 127) * its code as E2M1.
struct Mxfp4 : Sizes<32, 4, 1> {
  using Inputs = IntegerInputs<32, E2m1s::kBias, Scaling::kShort>;
  static constexpr int kLargest = E2m1s::kLargest;
  static constexpr float kUnit = 0.5f;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint8_t, 1>(block, to);
    return block.skip(1);
  }

  static LEADOUT_INLINE Words code(const Words* words, int i) { return split_nibbles(words, i); }

  // The smallest scale would be subnormal, and reads as zero.
  static LEADOUT_INLINE void read_head(const uint8_t* from, int half, StepScales (&steps)[1]) {
    steps[0].scales[half] = Floats(load_bytes(from) << 23);
  }

  static LEADOUT_INLINE Levels levels(const Codebook&) {
    return biased(kDoubledE2m1, E2m1s::kBias);
  }
};

// In the file: 16 bytes of a 4-bit scale and minimum, the pairs of bits, and FP16 d and dmin.
// A weight is d * scale * code - dmin * minimum.
struct Q2K : Sizes<256, 2, 20> {
  using Inputs = IntegerInputs<16, 0, Scaling::kShortWithOffsets>;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint32_t, 4>(block, to);
    interleave<uint16_t, 2>(block.skip(80), to + 4 * kVectorBytes);
    return block.skip(16);
  }

  static LEADOUT_INLINE Words code(const Words* words, int i) { return split_pairs(words, i); }

  static LEADOUT_INLINE void read_head(const uint8_t* from, int half, StepScales (&steps)[16]) {
    const Floats scale = load_halves(from + 4 * kVectorBytes),
                 offset = -load_halves(from + 4 * kVectorBytes + 2 * kLanes);
    LEADOUT_UNROLL
    for (int step = 0; step < 16; ++step) {
      const Words both = load<Words>(from + step / 4 * kVectorBytes) >> (step % 4 * 8);
      steps[step].scales[half] = scale * as_floats(both & 0x0f);
      steps[step].offsets[half] = offset * (1.0f / 16) * as_floats(both & 0xf0);
    }
  }
};

// In the file: the third bits, the pairs of lower ones, sixteen 6-bit scales in 12 bytes, and FP16
// d. A weight is d * (scale - 32) * (code - 4).
struct Q3K : Sizes<256, 3, 14> {
  using Inputs = IntegerInputs<16, 4, Scaling::kShort>;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint32_t, 3>(block.skip(96), to);
    interleave<uint16_t, 1>(block.skip(108), to + 3 * kVectorBytes);
    return block;
  }

  static LEADOUT_INLINE Words code(const Words* words, int i) {
    return split_pairs(words + 8, i) | split_bits(words, i) << 2;
  }

  static LEADOUT_INLINE void read_head(const uint8_t* from, int half, StepScales (&steps)[16]) {
    const Floats quarter = load_halves(from + 3 * kVectorBytes) * 0.25f;
    const Words high = load<Words>(from + 2 * kVectorBytes);
    LEADOUT_UNROLL
    for (int step = 0; step < 16; ++step) {
      const Words low = load<Words>(from + step / 4 % 2 * kVectorBytes) >> (step / 8 * 4);
      // At the top of a byte, and with its top bit flipped, it is 4 * (scale - 32).
      const Words scales = (low & 0x0f0f0f0f) << 2 | (high << (6 - step / 4 * 2) & 0xc0c0c0c0);
      steps[step].scales[half] = quarter * signed_byte(scales ^ 0x80808080, step % 4);
    }
  }
};

// In the file: FP16 d and dmin, eight 6-bit scales and minimums in 12 bytes, for Q5_K 32 bytes of
// fifth bits, and 128 bytes of nibbles. A weight is d * scale * code - dmin * minimum.
template <int kBits>
struct KWithMinimums : Sizes<256, kBits, 16> {
  using Inputs = IntegerInputs<32, 0, Scaling::kShortWithOffsets>;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint16_t, 2>(block, to);
    interleave<uint32_t, 3>(block.skip(4), to + kVectorBytes);
    return block.skip(16);
  }

  static LEADOUT_INLINE Words code(const Words* words, int i) {
    const Words low = words[(kBits - 4 + i / 16) * 8 + i % 8] >> (i / 8 % 2 * 4) & 0x0f0f0f0f;
    return kBits == 4 ? low : low | split_bits(words, i) << 4;
  }

  static LEADOUT_INLINE void read_head(const uint8_t* from, int half, StepScales (&steps)[8]) {
    const Floats scale = load_halves(from), offset = -load_halves(from + 2 * kLanes);
    const Words first = load<Words>(from + kVectorBytes),
                second = load<Words>(from + 2 * kVectorBytes),
                third = load<Words>(from + 3 * kVectorBytes);
    const Words scales[2] = {first & 0x3f3f3f3f, (third & 0x0f0f0f0f) | (first >> 2 & 0x30303030)};
    const Words minimums[2] = {second & 0x3f3f3f3f,
                               (third >> 4 & 0x0f0f0f0f) | (second >> 2 & 0x30303030)};
    LEADOUT_UNROLL
    for (int step = 0; step < 8; ++step) {
      steps[step].scales[half] = scale * signed_byte(scales[step / 4], step % 4);
      steps[step].offsets[half] = offset * signed_byte(minimums[step / 4], step % 4);
    }
  }
};

using Q4K = KWithMinimums<4>;
using Q5K = KWithMinimums<5>;

// In the file: 128 bytes of nibbles, the pairs of higher bits, 16 int8 scales and FP16 d.
// A weight is d * scale * (code - 32).
struct Q6K : Sizes<256, 6, 18> {
  using Inputs = IntegerInputs<16, 32, Scaling::kShort>;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint32_t, 4>(block.skip(192), to);
    interleave<uint16_t, 1>(block.skip(208), to + 4 * kVectorBytes);
    return block;
  }

  static LEADOUT_INLINE Words code(const Words* words, int i) {
    const Words low = words[i / 32 * 16 + i % 16] >> (i / 16 % 2 * 4) & 0x0f0f0f0f;
    return low | split_pairs(words + 32, i) << 4;
  }

  static LEADOUT_INLINE void read_head(const uint8_t* from, int half, StepScales (&steps)[16]) {
    const Floats scale = load_halves(from + 4 * kVectorBytes);
    LEADOUT_UNROLL
    for (int step = 0; step < 16; ++step) {
      const Words scales = load<Words>(from + step / 4 * kVectorBytes);
      steps[step].scales[half] = scale * signed_byte(scales, step % 4);
    }
  }
};

// In the file: FP16 d, the top two and the low four bits of eight scales, and the nibbles.
// A weight is d * (scale - 32) * its code's level.
struct Iq4Xs : Sizes<256, 4, 8> {
  using Inputs = Iq4Nl::Inputs;
  static constexpr int kLargest = kAnyByte;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint16_t, 1>(block, to);
    interleave<uint8_t, 2>(block.skip(2), to + 2 * kLanes);
    interleave<uint32_t, 1>(block.skip(4), to + kVectorBytes);
    return block.skip(8);
  }

  static LEADOUT_INLINE Words code(const Words* words, int i) { return split_nibbles(words, i); }

  static LEADOUT_INLINE void read_head(const uint8_t* from, int half, StepScales (&steps)[8]) {
    const Floats scale = load_halves(from);
    const Words high = load_bytes(from + 2 * kLanes) << 4 | load_bytes(from + 3 * kLanes) << 12;
    const Words low = load<Words>(from + kVectorBytes);
    LEADOUT_UNROLL
    for (int step = 0; step < 8; ++step) {
      steps[step].scales[half] =
          scale * as_floats(((low >> 4 * step & 0x0f) | (high >> 2 * step & 0x30)) - 32);
    }
  }

  static LEADOUT_INLINE Levels levels(const Codebook& codebook) { return Iq4Nl::levels(codebook); }
};
