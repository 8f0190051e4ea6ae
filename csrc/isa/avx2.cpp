// AVX2 with FMA and F16C: Haswell, Zen and later.

#include <immintrin.h>

#include "kernels.h"

namespace leadout {
namespace {

constexpr const char* kName = "avx2";
constexpr int kLanes = 8;
constexpr int kIntegerTileRows = 8;
constexpr int kFloatTileRows = 6;
constexpr int kNibbleBias = 12;
constexpr int kByteBias = 0;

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

LEADOUT_INLINE void store_narrow(void* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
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

LEADOUT_INLINE Ints decode_nibbles(Words nibbles) {
  const __m128i table = _mm_add_epi8(load<__m128i>(kDoubledE2m1), _mm_set1_epi8(kNibbleBias));
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(nibbles)));
}

LEADOUT_INLINE __m256i broadcast(const uint8_t* x) { return _mm256_set1_epi32(load<int32_t>(x)); }

LEADOUT_INLINE Ints add_pairs(__m256i shorts) {
  return Ints(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)));
}

// Eight products of at most 24 * 127 fit 16 bits, so one widening serves the whole block.
LEADOUT_INLINE Ints dot_nibbles(Ints sum, const Ints (&codes)[4], const uint8_t* x) {
  __m256i shorts = _mm256_maddubs_epi16(__m256i(codes[0]), broadcast(x));
  LEADOUT_UNROLL
  for (int i = 1; i < 4; ++i) {
    shorts =
        _mm256_add_epi16(shorts, _mm256_maddubs_epi16(__m256i(codes[i]), broadcast(x + 4 * i)));
  }
  return sum + add_pairs(shorts);
}

// Biased codes would saturate the 16-bit pair sums, so their signs move to the activations.
LEADOUT_INLINE Ints dot_bytes(Ints sum, const Ints (&codes)[8], const uint8_t* x) {
  LEADOUT_UNROLL
  for (int i = 0; i < 8; ++i) {
    const __m256i signed_x = _mm256_sign_epi8(broadcast(x + 4 * i), __m256i(codes[i]));
    sum += add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(codes[i])), signed_x));
  }
  return sum;
}

#include "kernels/table.h"

}  // namespace

const Kernels& avx2_kernels() { return kTable; }

}  // namespace leadout
