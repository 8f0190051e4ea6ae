// Weights with integer codes. They take int8 activations, scaled per row and per step.

// What the codes of one step stand for: (code - bias) * scale + offset.
struct StepScales {
  Floats scales[2], offsets[2];
};

enum class Scaling {
  kShort,             // scales of at most 22 significant bits
  kShortWithOffsets,  // the same
  kAnyWithOffsets,
};

struct Rounded {
  float scale;
  int32_t total;
};

LEADOUT_INLINE Rounded round_to_bytes(const float* values, int count, uint8_t* codes) {
  const float peak = peak_of(values, count), inverse = 127.0f / larger(peak, 1e-30f);
  Ints totals = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats rounded = load<Floats>(values + i) * inverse + kIntegerBase;
    const Ints own = Ints(Words(rounded) - kIntegerBaseBits);
    store_narrow(codes + i, own);
    totals += own;
  }
  return {peak * (1.0f / 127), sum_lanes(totals)};
}

// An encoded step is its codes, its scale, the value that the dot product starts from and, for
// offsets, the sum of its rounded values. The start undoes the bias of the weight codes and holds
// kIntegerBase, so the integer sum can be read as a float without a conversion. Tiles up to
// `kUnrolled` rows get code of their own, which is faster and takes longer to compile.
template <int kStepValues, int kWeightBias, Scaling kScaling, int kUnrolled = 4>
struct IntegerInputs {
  static constexpr bool kOffsets = kScaling != Scaling::kShort;
  static constexpr int kValues = kStepValues;
  static constexpr int kVectors = kValues / 4;  // of weight codes, in each half
  static constexpr int kBytes = kValues + 8 + 4 * kOffsets;
  static constexpr int kTileRows = kValues == 16 ? kShortStepTileRows : kLongStepTileRows;
  static constexpr int kDotRows = kValues == 16 ? kShortStepDotRows : kLongStepDotRows;
  static constexpr int kUnrolledRows =
      kUnrolled < kUnrolledIntegerRows ? kUnrolled : kUnrolledIntegerRows;

  // Where in the encoded step an input lies.
  static constexpr int place(int input) { return input; }

  static LEADOUT_INLINE void encode(const float* values, uint8_t* out) {
    const auto [scale, total] = round_to_bytes(values, kValues, out);
    store(out + kValues, scale);
    store(out + kValues + 4, kIntegerBaseBits - kWeightBias * uint32_t(total));
    if constexpr (kOffsets) store(out + kValues + 8, scale * float(total));
  }

  // No code is above `kLargest`; see `add_dots`.
  template <int kLargest, int kRows>
  static LEADOUT_INLINE void add_products(const Ints (&codes)[2][kVectors], const StepScales& step,
                                          Tile tile, Floats (&sums)[kRows][2]) {
    // Exact for short scales, since the base has 2 significant bits.
    const Floats bases[2] = {step.scales[0] * -kIntegerBase, step.scales[1] * -kIntegerBase};
    if constexpr (kRows <= kUnrolledRows) {
      add_rows<kLargest, kRows>(codes, step, bases, tile.data, sums);
    } else {
      int row = 0;
      LEADOUT_KEEP_LOOP
      for (; row + kDotRows <= tile.rows; row += kDotRows) {
        add_rows<kLargest, kDotRows>(codes, step, bases, tile.data + row * kBytes, sums + row);
      }
      LEADOUT_KEEP_LOOP
      for (; kDotRows > 1 && row < tile.rows; ++row) {
        add_rows<kLargest, 1>(codes, step, bases, tile.data + row * kBytes, sums + row);
      }
    }
  }

  // Bytes wrap, so the subtraction is right for signed and for unsigned codes.
  static LEADOUT_INLINE Floats weights_at(int place, const Ints (&codes)[kVectors],
                                          const StepScales& step, int half) {
    const Words top = (Words(codes[place / 4]) >> place % 4 * 8) - kWeightBias;
    const Floats scaled =
        __builtin_convertvector(Ints(top << 24) >> 24, Floats) * step.scales[half];
    return kOffsets ? scaled + step.offsets[half] : scaled;
  }

 private:
  template <int kLargest, int kRows>
  static LEADOUT_INLINE void add_rows(const Ints (&codes)[2][kVectors], const StepScales& step,
                                      const Floats (&bases)[2], const uint8_t* tile,
                                      Floats (*sums)[2]) {
    constexpr int kFirst = kRows < kDotRows ? kRows : kDotRows;
    add_dots<kLargest, kFirst, kVectors>(
        [&](int half, int i) LEADOUT_INLINE_LAMBDA { return codes[half][i]; }, tile, kBytes,
        [&](int row, int) LEADOUT_INLINE_LAMBDA {
          return splat(load<int32_t>(tile + row * kBytes + kValues + 4));
        },
        [&](int row, int half, Ints dot) LEADOUT_INLINE_LAMBDA {
          const uint8_t* numbers = tile + row * kBytes + kValues;
          const Floats product = kScaling == Scaling::kAnyWithOffsets || !kFusedRoundsOnce
                                     ? (Floats(dot) - kIntegerBase) * step.scales[half]
                                     : fused(Floats(dot), step.scales[half], bases[half]);
          Floats& sum = sums[row][half];
          if constexpr (kOffsets) {
            sum = fused(step.offsets[half], splat(load<float>(numbers + 8)), sum);
          }
          sum = fused(product, splat(load<float>(numbers)), sum);
        });
    if constexpr (kRows > kFirst) {
      add_rows<kLargest, kRows - kFirst>(codes, step, bases, tile + kFirst * kBytes, sums + kFirst);
    }
  }
};

// Makes a format of a class that has all its members but the last two, and instead:
//
//   kLargest                  as in `add_dots`
//   read(step, half, codes)   one step's codes, each with the bias of `Inputs`
//   scales(step)              its `StepScales`
template <class Decoder>
struct Integer : Decoder {
  using Inputs = typename Decoder::Inputs;

  template <int kRows>
  LEADOUT_INLINE void add(int step, Tile tile, Floats (&sums)[kRows][2]) const {
    Ints codes[2][Inputs::kVectors];
    this->read(step, 0, codes[0]);
    this->read(step, 1, codes[1]);
    Inputs::template add_products<Decoder::kLargest>(codes, this->scales(step), tile, sums);
  }

  void widen(int step, int half, Floats* out) const {
    Ints codes[Inputs::kVectors];
    this->read(step, half, codes);
    const StepScales& scales = this->scales(step);
    LEADOUT_KEEP_LOOP
    for (int i = 0; i < Inputs::kValues; ++i) {
      out[i] = Inputs::weights_at(Inputs::place(i), codes, scales, half);
    }
  }
};

// The bias of codes from -`peak` to `peak`.
constexpr int bias_for(int peak) { return kUnsignedCodes ? peak : 0; }

LEADOUT_INLINE Levels biased(const int8_t (&levels)[16], int bias) {
  typedef uint8_t Wrapping __attribute__((vector_size(16)));
  return Levels(load<Wrapping>(levels) + uint8_t(bias));
}

// Of a lane's eight nibbles, the low ones are four consecutive inputs and the high ones the next.
template <int kVectors>
LEADOUT_INLINE void read_nibbles(const uint8_t* from, Ints (&codes)[kVectors]) {
  LEADOUT_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    codes[i] = Ints(load<Words>(from + i / 2 * kVectorBytes) >> (i % 2 * 4) & 0x0f0f0f0f);
  }
}

// Ways to hold one step's codes. `read` gives each as its value plus kBias.
template <int kStepValues>
struct Nibbles {
  static constexpr int kValues = kStepValues, kBytes = kValues / 2;
  static constexpr int kBias = 8, kLargest = 15;

  // A checkpoint has consecutive inputs in the two nibbles of a byte.
  static LEADOUT_INLINE void pack(SourceRows codes, uint8_t* to) {
    interleave<uint32_t, kBytes / 4>(codes, to);
    for (int i = 0; i < kBytes / 4; ++i) {
      Words x = load<Words>(to + i * kVectorBytes);
      x = (x & 0xff0000ff) | (x >> 8 & 0x0000ff00) | (x << 8 & 0x00ff0000);
      x = (x & 0xf00ff00f) | (x >> 4 & 0x00f000f0) | (x << 4 & 0x0f000f00);
      store(to + i * kVectorBytes, x);
    }
  }

  static LEADOUT_INLINE void read(const uint8_t* from, Ints (&codes)[kValues / 4]) {
    read_nibbles(from, codes);
  }
};

// Twice the E2M1 values.
struct E2m1s : Nibbles<16> {
  static constexpr int kBias = bias_for(12), kLargest = kBias + 12;

  static LEADOUT_INLINE void read(const uint8_t* from, Ints (&codes)[4]) {
    read_nibbles(from, codes);
    LEADOUT_UNROLL
    for (Ints& code : codes) code = decode_nibbles(biased(kDoubledE2m1, kBias), Words(code));
  }
};

template <int kStepValues>
struct SignedBytes {
  static constexpr int kValues = kStepValues, kBytes = kValues;
  static constexpr int kBias = kByteBias, kLargest = kAnyByte;

  static LEADOUT_INLINE void pack(SourceRows codes, uint8_t* to) {
    interleave<uint32_t, kBytes / 4>(codes, to);
    for (int i = 0; i < kBytes * kLanes; ++i) to[i] ^= kByteBias;
  }

  static LEADOUT_INLINE void read(const uint8_t* from, Ints (&codes)[kValues / 4]) {
    LEADOUT_UNROLL
    for (int i = 0; i < kValues / 4; ++i) codes[i] = load<Ints>(from + i * kVectorBytes);
  }
};

// Ways to hold one step's scale: `kCount` of `Unit`.
struct E4m3Scale {
  using Unit = uint8_t;
  static constexpr int kCount = 1;
  static constexpr Scaling kScaling = Scaling::kShort;
  static LEADOUT_INLINE void read(const uint8_t* from, Floats& scale, Floats&) {
    scale = load_e4m3_scales(from);
  }
};

struct HalfScale {
  using Unit = uint16_t;
  static constexpr int kCount = 1;
  static constexpr Scaling kScaling = Scaling::kShort;
  static LEADOUT_INLINE void read(const uint8_t* from, Floats& scale, Floats&) {
    scale = load_halves(from);
  }
};

struct ScaleAndOffset : Singles {
  static constexpr int kCount = 2;
  static constexpr Scaling kScaling = Scaling::kAnyWithOffsets;
};

// A block of one step: its codes, then its scale.
template <class Codes, class Scale, int kUnrolled>
struct Scaled {
  using Inputs = IntegerInputs<Codes::kValues, Codes::kBias, Scale::kScaling, kUnrolled>;
  static constexpr int kSteps = 1, kLargest = Codes::kLargest;
  static constexpr int kCodeBytes = Codes::kBytes;
  static constexpr int kScaleBytes = Scale::kCount * sizeof(typename Scale::Unit);
  static constexpr float kUnit = 1;

  static LEADOUT_INLINE void pack(SourceRows codes, SourceRows scales, uint8_t* to) {
    Codes::pack(codes, to);
    interleave<typename Scale::Unit, Scale::kCount>(scales, to + kCodeBytes * kLanes);
  }

  LEADOUT_INLINE void open(const uint8_t* at, const Codebook&) { block = at; }

  LEADOUT_INLINE void read(int, int half, Ints (&codes)[Inputs::kVectors]) const {
    Codes::read(block + half * kHalfBytes<Scaled>, codes);
  }

  LEADOUT_INLINE StepScales scales(int) const {
    StepScales step = {};
    LEADOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint8_t* from = block + half * kHalfBytes<Scaled> + kCodeBytes * kLanes;
      Scale::read(from, step.scales[half], step.offsets[half]);
    }
    return step;
  }

  const uint8_t* block;
};

struct Nvfp4 : Integer<Scaled<E2m1s, E4m3Scale, kUnrolledIntegerRows>> {
  static constexpr float kUnit = kE4m3Unit / 2;
};

using Int4 = Integer<Scaled<Nibbles<32>, HalfScale, 4>>;
using Int8 = Integer<Scaled<SignedBytes<32>, HalfScale, kUnrolledIntegerRows>>;
// These two hold whatever the others cannot. They are rare, so little of them is unrolled.
using AffineInt4 = Integer<Scaled<Nibbles<32>, ScaleAndOffset, 1>>;
using AffineInt8 = Integer<Scaled<SignedBytes<16>, ScaleAndOffset, 1>>;
