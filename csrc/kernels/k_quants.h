// GGUF's Q4_K, Q5_K and Q6_K, in as many bytes as the file has.
//
// A block is 256 weights under one FP16 scale, and each step has a small integer scale of its own.
// The scales stay as they are in the file. The codes are regrouped, so that a step's lie together.

// One step's codes of 4 to 6 bits: their low nibbles, then any higher bits in one more vector.
template <int kBits, int kVectors>
struct Planes {
  static constexpr int kHighBits = kBits - 4;
  static constexpr int kLowBytes = kVectors / 2 * kVectorBytes;
  static constexpr int kBytes = kLowBytes + (kHighBits ? kVectorBytes : 0);
  static_assert(kHighBits == 0 || kHighBits * kVectors == 8);

  // code(i) is the vector of inputs 4i to 4i + 3.
  template <class Code>
  static LEADOUT_INLINE void write(const Code& code, uint8_t* to) {
    Words low[kVectors / 2] = {}, high = {};
    for (int i = 0; i < kVectors; ++i) {
      const Words whole = code(i);
      low[i / 2] |= (whole & 0x0f0f0f0f) << (i % 2 * 4);
      high |= (whole >> 4 & 0x0f0f0f0f) << (i * kHighBits);
    }
    __builtin_memcpy(to, low, kLowBytes);
    if constexpr (kHighBits > 0) store(to + kLowBytes, high);
  }

  static LEADOUT_INLINE void read(const uint8_t* from, Ints (&codes)[kVectors]) {
    read_nibbles(from, codes);
    if constexpr (kHighBits > 0) {
      const Words high = load<Words>(from + kLowBytes);
      LEADOUT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const int at = i * kHighBits;
        const Words moved = at < 4 ? high << (4 - at) : high >> (at - 4);
        codes[i] |= Ints(moved & ((1 << kHighBits) - 1) * 0x10101010);
      }
    }
  }
};

LEADOUT_INLINE Floats signed_byte(Words bytes, int index) {
  return __builtin_convertvector(Ints(bytes << (24 - 8 * index)) >> 24, Floats);
}

// In the file: FP16 d and dmin, eight 6-bit scales and minimums in 12 bytes, for Q5_K 32 bytes of
// fifth bits, and 128 bytes of nibbles. A weight is d * scale * code - dmin * minimum.
template <int kCodeBits>
struct KWithMinimums {
  using Inputs = IntegerInputs<32, 0, Scaling::kShortWithOffsets>;
  static constexpr int kBits = kCodeBits;
  static constexpr int kHeadBytes = 16;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint16_t, 2>(block, to);
    interleave<uint32_t, 3>(block.skip(4), to + kVectorBytes);
    return block.skip(kHeadBytes);
  }

  // The codes of inputs 4i to 4i + 3 of a step, from the file's words.
  static LEADOUT_INLINE Words code(const Words* words, int step, int i) {
    const Words low = words[(kBits - 4 + step / 2) * 8 + i] >> (step % 2 * 4) & 0x0f0f0f0f;
    return kBits == 4 ? low : low | (words[i] >> step & 0x01010101) << 4;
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

// In the file: 128 bytes of nibbles, 64 of higher pairs of bits, 16 int8 scales and FP16 d.
// A weight is d * scale * (code - 32).
struct KSymmetric {
  using Inputs = IntegerInputs<16, 32, Scaling::kShort>;
  static constexpr int kBits = 6;
  static constexpr int kHeadBytes = 18;

  static LEADOUT_INLINE SourceRows pack_head(SourceRows block, uint8_t* to) {
    interleave<uint32_t, 4>(block.skip(192), to);
    interleave<uint16_t, 1>(block.skip(208), to + 4 * kVectorBytes);
    return block;
  }

  // Each 128 weights are four runs of 32, which share 64 bytes of nibbles and 32 of pairs.
  static LEADOUT_INLINE Words code(const Words* words, int step, int i) {
    const int part = step / 8, run = step / 2 % 4, word = step % 2 * 4 + i;
    const Words low = words[part * 16 + run % 2 * 8 + word] >> (run / 2 * 4) & 0x0f0f0f0f;
    return low | (words[32 + part * 8 + word] >> (run * 2) & 0x03030303) << 4;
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

// The head of scales, then each step's planes.
template <class Layout>
struct KQuant {
  using Inputs = typename Layout::Inputs;
  using StepCodes = Planes<Layout::kBits, Inputs::kVectors>;
  static constexpr int kSteps = 256 / Inputs::kValues;
  static constexpr int kWords = 256 * Layout::kBits / 32;
  static constexpr int kCodeBytes = Layout::kHeadBytes + 4 * kWords;
  static constexpr int kScaleBytes = 0;
  static constexpr float kUnit = 1;

  static LEADOUT_INLINE void pack(SourceRows block, SourceRows, uint8_t* to) {
    Words words[kWords] = {};
    interleave<uint32_t, kWords>(Layout::pack_head(block, to), words);
    for (int step = 0; step < kSteps; ++step) {
      StepCodes::write([&](int i) { return Layout::code(words, step, i); }, to + codes_at(step));
    }
  }

  // Not inlined, so that all the tile heights share it.
  __attribute__((noinline)) void open(const uint8_t* at) {
    block = at;
    for (int half = 0; half < 2; ++half) {
      Layout::read_head(block + half * kHalfBytes<KQuant>, half, steps);
    }
  }

  template <int kRows>
  LEADOUT_INLINE void add(int step, Tile tile, Floats (&sums)[kRows][2]) const {
    Ints codes[2][Inputs::kVectors];
    StepCodes::read(block + codes_at(step), codes[0]);
    StepCodes::read(block + kHalfBytes<KQuant> + codes_at(step), codes[1]);
    Inputs::template add_products<(1 << Layout::kBits) - 1>(codes, steps[step], tile, sums);
  }

  static LEADOUT_INLINE int codes_at(int step) {
    return Layout::kHeadBytes * kLanes + step * StepCodes::kBytes;
  }

  const uint8_t* block;
  StepScales steps[kSteps];
};

using Q4K = KQuant<KWithMinimums<4>>;
using Q5K = KQuant<KWithMinimums<5>>;
using Q6K = KQuant<KSymmetric>;
