// Matrix products straight from packed weights.
//
// A format says how a block of a panel is laid out, how activations are encoded for it, and how
// one block is added to the sums of a tile of rows. A block is unpacked once for the whole tile.
//
// A panel is two vectors of outputs, whose blocks alternate in memory. With one, the loop would
// wait on broadcasting activations and not on arithmetic.

constexpr int kPanelOutputs = 2 * kLanes;

// Copies `kCount` units from each row, so that unit i of all the lanes is contiguous.
template <class Unit, int kCount>
LEADOUT_INLINE void interleave(const uint8_t* from, size_t row_bytes, int rows, uint8_t* to) {
  for (int row = 0; row < rows; ++row) {
    LEADOUT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      store(to + (i * kLanes + row) * sizeof(Unit),
            load<Unit>(from + row * row_bytes + i * sizeof(Unit)));
    }
  }
}

// Formats with integer codes take int8 activations, scaled per row and per block of weights.
// An encoded block is its codes, its scale, and the value that the dot product starts from. That
// start undoes the bias of the weight codes and holds kIntegerBase, so the integer sum can be
// read as a float without a conversion.
template <int kValues, int kWeightBias>
struct IntegerActivations {
  static constexpr int kBlockValues = kValues;
  static constexpr int kBlockBytes = kValues + 8;
  static constexpr int kTileRows = kIntegerTileRows;

  static LEADOUT_INLINE void encode(const float* values, uint8_t* out) {
    const float peak = peak_of(values, kValues);
    const float inverse = 127.0f / larger(peak, 1e-30f);
    Ints total = {};
    for (int i = 0; i < kValues; i += kLanes) {
      const Floats rounded = load<Floats>(values + i) * inverse + kIntegerBase;
      const Ints codes = Ints(Words(rounded) - kIntegerBaseBits);
      store_narrow(out + i, codes);
      total += codes;
    }
    store(out + kValues, peak * (1.0f / 127));
    store(out + kValues + 4, kIntegerBaseBits - kWeightBias * uint32_t(sum_lanes(total)));
  }

  template <int kRows, class Dot>
  static LEADOUT_INLINE void add_products(Dot dot, const Floats (&scales)[2], const uint8_t* tile,
                                          Floats (&sums)[kRows][2]) {
    // Exact: a scale has at most 11 significant bits and the base has 2.
    const Floats bases[2] = {scales[0] * -kIntegerBase, scales[1] * -kIntegerBase};
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uint8_t* block = tile + row * kBlockBytes;
      const Ints start = splat(load<int32_t>(block + kValues + 4));
      const Floats scale = splat(load<float>(block + kValues));
      LEADOUT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats product = fused(Floats(dot(start, half, block)), scales[half], bases[half]);
        sums[row][half] = fused(product, scale, sums[row][half]);
      }
    }
  }
};

// Two vectors of nibbles, then an E4M3 scale a lane. Of a lane's eight nibbles, the low ones are
// four consecutive inputs and the high ones the next four.
struct Nvfp4 : IntegerActivations<16, kNibbleBias> {
  static constexpr int kWeightBytes = 9;
  static constexpr int kScaleBytes = 1;
  static constexpr float kUnit = kE4m3Unit / 2;

  static LEADOUT_INLINE void pack(const uint8_t* codes, const uint8_t* scales, int rows, int block,
                                  int blocks, uint8_t* to) {
    interleave<uint32_t, 2>(codes + block * 8, size_t(blocks) * 8, rows, to);
    interleave<uint8_t, 1>(scales + block, blocks, rows, to + 2 * kVectorBytes);
    for (int i = 0; i < 2; ++i) {
      Words x = load<Words>(to + i * kVectorBytes);
      x = (x & 0xff0000ff) | (x >> 8 & 0x0000ff00) | (x << 8 & 0x00ff0000);
      x = (x & 0xf00ff00f) | (x >> 4 & 0x00f000f0) | (x << 4 & 0x0f000f00);
      store(to + i * kVectorBytes, x);
    }
  }

  template <int kRows>
  static LEADOUT_INLINE void add_block(const uint8_t* weights, const uint8_t* tile,
                                       Floats (&sums)[kRows][2]) {
    Ints codes[2][4];
    Floats scales[2];
    LEADOUT_UNROLL
    for (int half = 0; half < 2; ++half, weights += kWeightBytes * kLanes) {
      LEADOUT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words nibbles = load<Words>(weights + i / 2 * kVectorBytes) >> (i % 2 * 4);
        codes[half][i] = decode_nibbles(nibbles & 0x0f0f0f0f);
      }
      scales[half] = load_e4m3_scales(weights + 2 * kVectorBytes);
    }
    add_products(
        [&](Ints sum, int half, const uint8_t* x) { return dot_nibbles(sum, codes[half], x); },
        scales, tile, sums);
  }
};

// Eight vectors of four codes a lane, then an FP16 scale a lane.
struct Int8 : IntegerActivations<32, kByteBias> {
  static constexpr int kWeightBytes = 34;
  static constexpr int kScaleBytes = 2;
  static constexpr float kUnit = 1;

  static LEADOUT_INLINE void pack(const uint8_t* codes, const uint8_t* scales, int rows, int block,
                                  int blocks, uint8_t* to) {
    interleave<uint32_t, 8>(codes + block * 32, size_t(blocks) * 32, rows, to);
    interleave<uint16_t, 1>(scales + block * 2, size_t(blocks) * 2, rows, to + 8 * kVectorBytes);
    for (int i = 0; i < 8 * kVectorBytes; ++i) to[i] ^= kByteBias;
  }

  template <int kRows>
  static LEADOUT_INLINE void add_block(const uint8_t* weights, const uint8_t* tile,
                                       Floats (&sums)[kRows][2]) {
    Ints codes[2][8];
    Floats scales[2];
    LEADOUT_UNROLL
    for (int half = 0; half < 2; ++half, weights += kWeightBytes * kLanes) {
      LEADOUT_UNROLL
      for (int i = 0; i < 8; ++i) codes[half][i] = load<Ints>(weights + i * kVectorBytes);
      scales[half] = load_halves(weights + 8 * kVectorBytes);
    }
    add_products(
        [&](Ints sum, int half, const uint8_t* x) { return dot_bytes(sum, codes[half], x); },
        scales, tile, sums);
  }
};

// Ways to read two vectors of floats from consecutive memory. `Unit` is what `interleave` moves.
struct BfloatPairs {
  using Unit = uint32_t;
  static constexpr int kBytes = 2;
  static LEADOUT_INLINE void read(const uint8_t* from, Floats& first, Floats& second) {
    const Words pairs = load<Words>(from);
    first = Floats(pairs << 16);
    second = Floats(pairs & 0xffff0000);
  }
};

struct Halves {
  using Unit = uint16_t;
  static constexpr int kBytes = 2;
  static LEADOUT_INLINE void read(const uint8_t* from, Floats& first, Floats& second) {
    first = load_halves(from);
    second = load_halves(from + 2 * kLanes);
  }
};

struct Singles {
  using Unit = uint32_t;
  static constexpr int kBytes = 4;
  static LEADOUT_INLINE void read(const uint8_t* from, Floats& first, Floats& second) {
    first = load<Floats>(from);
    second = load<Floats>(from + kVectorBytes);
  }
};

// Floating-point weights take FP32 activations.
template <class Element>
struct Floating {
  static constexpr int kBlockValues = 16;
  static constexpr int kBlockBytes = 64;
  static constexpr int kWeightBytes = 16 * Element::kBytes;
  static constexpr int kScaleBytes = 0;
  static constexpr int kTileRows = kFloatTileRows;
  static constexpr float kUnit = 1;

  static LEADOUT_INLINE void encode(const float* values, uint8_t* out) {
    __builtin_memcpy(out, values, kBlockBytes);
  }

  static LEADOUT_INLINE void pack(const uint8_t* codes, const uint8_t*, int rows, int block,
                                  int blocks, uint8_t* to) {
    using Unit = typename Element::Unit;
    interleave<Unit, kWeightBytes / sizeof(Unit)>(codes + block * kWeightBytes,
                                                  size_t(blocks) * kWeightBytes, rows, to);
  }

  template <int kRows>
  static LEADOUT_INLINE void add_block(const uint8_t* weights, const uint8_t* tile,
                                       Floats (&sums)[kRows][2]) {
    _Pragma("GCC unroll 2") for (int input = 0; input < kBlockValues; input += 2) {
      const uint8_t* pair = weights + input * kLanes * Element::kBytes;
      Floats low[2], high[2];
      Element::read(pair, low[0], low[1]);
      Element::read(pair + kWeightBytes * kLanes, high[0], high[1]);
      LEADOUT_UNROLL
      for (int i = 0; i < 2; ++i) {
        LEADOUT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats x = splat(load<float>(tile + row * kBlockBytes + (input + i) * 4));
          sums[row][0] = fused(low[i], x, sums[row][0]);
          sums[row][1] = fused(high[i], x, sums[row][1]);
        }
      }
    }
  }
};

template <class Weights, int kRows>
__attribute__((noinline)) void multiply_rows(const Product& product) {
  constexpr int kStride = Weights::kWeightBytes * kPanelOutputs;
  // A tall tile needs the first-level cache for its activations, so its weights stop at the second.
  constexpr int kPrefetchBytes = kRows <= 2 ? 2048 : 4096, kLocality = kRows <= 2 ? 3 : 2;
  const uint8_t* weights = product.weights;
  const size_t panel_bytes = size_t(product.blocks) * kStride;
  const uintptr_t end = uintptr_t(weights) + product.panels * panel_bytes;
  const uintptr_t jump = uintptr_t(product.next) - end;
  for (int panel = 0; panel < product.panels; ++panel) {
    Floats sums[kRows][2];
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][0] = sums[row][1] = Floats{};
    const uint8_t* tile = product.tile;
    for (const uint8_t* last = weights + panel_bytes; weights != last; weights += kStride) {
      uintptr_t ahead = uintptr_t(weights) + kPrefetchBytes;
      ahead += ahead >= end ? jump : 0;
      LEADOUT_UNROLL
      for (int line = 0; line < kStride; line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + line), 0, kLocality);
      }
      Weights::add_block(weights, tile, sums);
      tile += kRows * Weights::kBlockBytes;
    }
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LEADOUT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats sum = sums[row][half] * (product.scales[row] * Weights::kUnit);
        float* out = product.out[row] + panel * kPanelOutputs + half * kLanes;
        store(out, product.accumulate ? load<Floats>(out) + sum : sum);
      }
    }
  }
}

template <class Weights, int kRows = Weights::kTileRows>
void multiply(const Product& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return multiply<Weights, kRows - 1>(product);
  }
  multiply_rows<Weights, kRows>(product);
}

template <class Weights>
void pack(const uint8_t* codes, const uint8_t* scales, int rows, int blocks, uint8_t* panel) {
  for (int block = 0; block < blocks; ++block) {
    for (int row = 0; row < kPanelOutputs; row += kLanes, panel += Weights::kWeightBytes * kLanes) {
      if (row >= rows) continue;
      const size_t skipped = size_t(row) * blocks;
      Weights::pack(codes + skipped * (Weights::kWeightBytes - Weights::kScaleBytes),
                    scales + skipped * Weights::kScaleBytes, smaller(rows - row, kLanes), block,
                    blocks, panel);
    }
  }
}

template <class Weights>
void encode(const float* values, int blocks, uint8_t* out, size_t block_stride) {
  for (int block = 0; block < blocks; ++block) {
    Weights::encode(values + block * Weights::kBlockValues, out + block * block_stride);
  }
}

template <class Weights>
constexpr FormatKernels format_kernels() {
  return {Weights::kBlockValues, Weights::kBlockBytes, Weights::kWeightBytes, Weights::kScaleBytes,
          Weights::kTileRows,    pack<Weights>,        encode<Weights>,       multiply<Weights>};
}
