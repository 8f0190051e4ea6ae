// `add_dots` for instruction sets that sum bytes straight into 32 bits, and have the registers to
// hold a step's codes. The including file defines `dot_bytes`, which adds, per lane, its four
// bytes of codes[i] times x[4i .. 4i + 3].

template <int kLargest, int kRows, int kVectors, class Code, class Start, class Finish>
LEADOUT_INLINE void add_dots(const Code& code, const uint8_t* x, int stride, const Start& start,
                             const Finish& finish) {
  Ints codes[2][kVectors];
  LEADOUT_UNROLL
  for (int i = 0; i < 2 * kVectors; ++i) codes[i % 2][i / 2] = code(i % 2, i / 2);
  LEADOUT_UNROLL
  for (int row = 0; row < kRows; ++row) {
    finish(row, 0, dot_bytes<kLargest>(start(row, 0), codes[0], x + row * stride));
    finish(row, 1, dot_bytes<kLargest>(start(row, 1), codes[1], x + row * stride));
  }
}
