// AVX2 with FMA and F16C: Haswell, Zen and later.

#include <immintrin.h>

#include "kernels.h"

namespace leadout {
namespace {

constexpr const char* kName = "avx2";
constexpr int kLanes = 8;
// A short step's codes fit the 16 registers, and any number of rows can pass by them. A long
// step's do not, so four rows' sums stay and the codes pass by.
constexpr int kShortStepTileRows = 16, kLongStepTileRows = 4, kUnrolledIntegerRows = 4;
constexpr int kShortStepDotRows = 1, kLongStepDotRows = 4;
// Each is the tallest tile whose sums do not spill.
constexpr int kFloatTileRows = 5, kAttentionTileRows = 6, kInt8AttentionTileRows = 4;
// A Zen 3 core reads two streams about a tenth faster than one.
constexpr int kSingleRowStreams = 2;
constexpr bool kFusedRoundsOnce = true;
constexpr bool kUnsignedCodes = true;
constexpr int kByteBias = 0, kLargestInput = 127;

#include "kernels/vector.h"

LEADOUT_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

template <class Vector, class Combine>
LEADOUT_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector(_mm256_permute2f128_ps(__m256(x), __m256(x), 1)));
  x = combine(x, Vector(_mm256_permute_ps(__m256(x), 0x4e)));
  return combine(x, Vector(_mm256_permute_ps(__m256(x), 0xb1)))[0];
}

template <class Vector>
LEADOUT_INLINE auto sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
LEADOUT_INLINE auto max_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return larger(a, b); });
}

LEADOUT_INLINE FourFloats max_of_each(const Floats (&x)[4]) {
  const auto pair = [](Floats a, Floats b) LEADOUT_INLINE_LAMBDA {
    return __m256d(_mm256_max_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)));
  };
  const __m256d low = pair(x[0], x[1]), high = pair(x[2], x[3]);
  const __m256 all =
      _mm256_max_ps(__m256(_mm256_unpacklo_pd(low, high)), __m256(_mm256_unpackhi_pd(low, high)));
  return _mm_max_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
}

LEADOUT_INLINE void store_narrow(void* to, Ints x) {
  const __m256i lowest = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(lowest),
                                                 _mm256_extracti128_si256(lowest, 1))));
}

LEADOUT_INLINE Words load_bytes(const uint8_t* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

LEADOUT_INLINE Floats load_halves(const uint8_t* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}

LEADOUT_INLINE Floats load_e4m3_scales(const uint8_t* from) {
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepu8_epi16(bytes), 7));
}

LEADOUT_INLINE void load_e4m3_pair(const uint8_t* from, Floats& first, Floats& second) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
  const __m256i halves = __m256i(Words(shifted) & 0xbfffbfff);
  first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  second = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

LEADOUT_INLINE Ints decode_nibbles(Levels table, Words nibbles) {
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(nibbles)));
}

LEADOUT_INLINE __m256i broadcast(const uint8_t* x) { return _mm256_set1_epi32(load<int32_t>(x)); }

LEADOUT_INLINE Ints add_pairs(__m256i shorts) {
  return Ints(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)));
}

// Holds a sum in its register at this point. The compiler would otherwise reorder the additions
// of a whole tile, and spill their terms.
LEADOUT_INLINE void settle(__m256i& sum) { asm volatile("" : "+x"(sum)); }

template <int kLargest, int kRows, int kVectors, class Code, class Start, class Finish>
LEADOUT_INLINE void add_dots(const Code& code_at, const uint8_t* x, int stride, const Start& start,
                             const Finish& finish) {
  // Small codes are summed in 16 bits for as long as that cannot overflow.
  constexpr int kRun =
      kLargest == kAnyByte || kLargest == kUnsignedInputs ? 1 : 32767 / (2 * 127 * kLargest);
  __m256i sums[kRows][2], shorts[kRows][2];
  LEADOUT_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const __m256i inputs = broadcast(x + row * stride + 4 * i);
      LEADOUT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const __m256i code = __m256i(code_at(half, i));
        // Biased bytes would saturate a pair's sum, so their signs move to the activations.
        const __m256i pairs =
            kLargest == kAnyByte
                ? _mm256_maddubs_epi16(_mm256_abs_epi8(code), _mm256_sign_epi8(inputs, code))
            : kLargest == kUnsignedInputs ? _mm256_maddubs_epi16(inputs, code)
                                          : _mm256_maddubs_epi16(code, inputs);
        __m256i &run = shorts[row][half], &sum = sums[row][half];
        run = i % kRun ? _mm256_add_epi16(run, pairs) : pairs;
        if ((i + 1) % kRun && i + 1 < kVectors) {
          settle(run);
          continue;
        }
        sum = __m256i((i < kRun ? start(row, half) : Ints(sum)) + add_pairs(run));
        settle(sum);
        if (i + 1 == kVectors) finish(row, half, Ints(sum));
      }
    }
  }
}

#include "kernels/single_look_ups.h"
#include "kernels/table.h"

}  // namespace

const Kernels& avx2_kernels() { return kTable; }

}  // namespace leadout
