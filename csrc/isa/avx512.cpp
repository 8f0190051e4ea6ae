// AVX-512 with VNNI: Ice Lake, Zen 4 and later.

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "kernels.h"

namespace leadout {
namespace {

constexpr const char* kName = "avx512-vnni";
constexpr int kLanes = 16;
constexpr int kShortStepTileRows = 16, kLongStepTileRows = 16, kUnrolledIntegerRows = 16;
constexpr int kShortStepDotRows = 2, kLongStepDotRows = 4;
constexpr int kFloatTileRows = 12, kAttentionTileRows = 12, kInt8AttentionTileRows = 6;
constexpr int kSingleRowStreams = 1;
constexpr bool kFusedRoundsOnce = true;
constexpr bool kUnsignedCodes = true;
constexpr int kByteBias = 128, kLargestInput = 255;

#include "kernels/vector.h"

LEADOUT_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
LEADOUT_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
LEADOUT_INLINE float max_lanes(Floats x) { return _mm512_reduce_max_ps(x); }
LEADOUT_INLINE int32_t sum_lanes(Ints x) { return _mm512_reduce_add_epi32(__m512i(x)); }
LEADOUT_INLINE int32_t max_lanes(Ints x) { return _mm512_reduce_max_epi32(__m512i(x)); }

LEADOUT_INLINE FourFloats max_of_each(const Floats (&x)[4]) {
  const auto pair = [](Floats a, Floats b) LEADOUT_INLINE_LAMBDA {
    return __m512d(_mm512_max_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b)));
  };
  const __m512d low = pair(x[0], x[1]), high = pair(x[2], x[3]);
  const __m512 all =
      _mm512_max_ps(__m512(_mm512_unpacklo_pd(low, high)), __m512(_mm512_unpackhi_pd(low, high)));
  const __m256 half = _mm256_max_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps(all, 1));
  return _mm_max_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
}

LEADOUT_INLINE void store_narrow(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }
LEADOUT_INLINE Words load_bytes(const uint8_t* from) {
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}

LEADOUT_INLINE Floats load_halves(const uint8_t* from) {
  return _mm512_cvtph_ps(load<__m256i>(from));
}

LEADOUT_INLINE Floats load_e4m3_scales(const uint8_t* from) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load<__m128i>(from)), 7));
}

LEADOUT_INLINE void load_e4m3_pair(const uint8_t* from, Floats& first, Floats& second) {
  const __m512i shifted = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load<__m256i>(from)), 7);
  const __m512i halves = __m512i(Words(shifted) & 0xbfffbfff);
  first = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
  second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
}

LEADOUT_INLINE Ints decode_nibbles(Levels table, Words nibbles) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(nibbles)));
}

// One permutation reaches 64 entries, and each higher bit of an index chooses between two halves.
// Even sixteen of them take a fraction of a gather's time.
template <int kEntries>
LEADOUT_INLINE Words look_up(const uint16_t* table, Words indices) {
  if constexpr (kEntries == 64) {
    return Words(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(indices),
                                           load<__m512i>(table + 32)));
  } else {
    constexpr int kHalf = kEntries / 2;
    return Words(_mm512_mask_blend_epi16(
        _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(kHalf)),
        __m512i(look_up<kHalf>(table, indices)), __m512i(look_up<kHalf>(table + kHalf, indices))));
  }
}

// Written out, because the compiler would finish one chain of these before it starts the next, and
// copy sums between registers. Each takes four cycles, and two can start in one.
LEADOUT_INLINE void add_bytes(Ints& sum, Ints unsigned_bytes, Ints signed_bytes) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
}

template <int kLargest, int kRows, int kVectors, class Code, class Start, class Finish>
LEADOUT_INLINE void add_dots(const Code& code, const uint8_t* x, int stride, const Start& start,
                             const Finish& finish) {
  Ints sums[kRows][2];
  LEADOUT_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Ints codes[2] = {code(0, i), code(1, i)};
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Ints inputs = splat(load<int32_t>(x + row * stride + 4 * i));
      LEADOUT_UNROLL
      for (int half = 0; half < 2; ++half) {
        Ints& sum = sums[row][half];
        if (i == 0) sum = start(row, half);
        kLargest == kUnsignedInputs ? add_bytes(sum, inputs, codes[half])
                                    : add_bytes(sum, codes[half], inputs);
        if (i + 1 == kVectors) finish(row, half, sum);
      }
    }
  }
}

#include "kernels/table.h"

}  // namespace

const Kernels& avx512_kernels() { return kTable; }

}  // namespace leadout
