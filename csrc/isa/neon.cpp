// NEON with dot products: Grace, Graviton 2, Apple's M1 and later.

#include <arm_neon.h>

#include "kernels.h"

namespace leadout {
namespace {

constexpr const char* kName = "neon-dotprod";
constexpr int kLanes = 4;
// Six rows of sums and a block of decoded NVFP4 weights fill the 32 registers. An 8-bit block is
// twice as large and spills a little, which takes about as many instructions as a lower tile.
constexpr int kShortStepTileRows = 6, kLongStepTileRows = 6, kUnrolledIntegerRows = 6;
constexpr int kShortStepDotRows = 1, kLongStepDotRows = 1;
constexpr int kFloatTileRows = 8, kAttentionTileRows = 8, kInt8AttentionTileRows = 6;
constexpr int kSingleRowStreams = 1;
constexpr bool kFusedRoundsOnce = true;
constexpr bool kUnsignedCodes = false;
constexpr int kByteBias = 0, kLargestInput = 127;

#include "kernels/vector.h"

LEADOUT_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
LEADOUT_INLINE float sum_lanes(Floats x) { return vaddvq_f32(x); }
LEADOUT_INLINE float max_lanes(Floats x) { return vmaxvq_f32(x); }
LEADOUT_INLINE int32_t sum_lanes(Ints x) { return vaddvq_s32(x); }
LEADOUT_INLINE int32_t max_lanes(Ints x) { return vmaxvq_s32(x); }

LEADOUT_INLINE FourFloats max_of_each(const Floats (&x)[4]) {
  return vpmaxq_f32(vpmaxq_f32(x[0], x[1]), vpmaxq_f32(x[2], x[3]));
}

LEADOUT_INLINE void store_narrow(void* to, Ints x) {
  const uint8x16_t low_bytes = {0, 4, 8, 12};
  store(to, Words(vqtbl1q_u8(uint8x16_t(x), low_bytes))[0]);
}

LEADOUT_INLINE Words load_bytes(const uint8_t* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8(uint8x16_t(Words{load<uint32_t>(from)})))));
}

LEADOUT_INLINE Floats load_halves(const uint8_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

LEADOUT_INLINE Floats load_e4m3_scales(const uint8_t* from) {
  const uint8x8_t bytes = vget_low_u8(uint8x16_t(Words{load<uint32_t>(from)}));
  return vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(vshll_n_u8(bytes, 7))));
}

LEADOUT_INLINE void load_e4m3_pair(const uint8_t* from, Floats& first, Floats& second) {
  const int16x8_t shifted = vshll_n_s8(vreinterpret_s8_u8(vld1_u8(from)), 7);
  const float16x8_t halves = vreinterpretq_f16_u32(Words(shifted) & 0xbfffbfff);
  first = vcvt_f32_f16(vget_low_f16(halves));
  second = vcvt_high_f32_f16(halves);
}

LEADOUT_INLINE Ints decode_nibbles(Levels table, Words nibbles) {
  return Ints(vqtbl1q_s8(int8x16_t(table), uint8x16_t(nibbles)));
}

// The by-lane form broadcasts four inputs itself, so one load serves four dot products.
template <int kLargest, int kCount>
LEADOUT_INLINE Ints dot_bytes(Ints sum, const Ints (&codes)[kCount], const uint8_t* x) {
  LEADOUT_UNROLL
  for (int i = 0; i < kCount; i += 4) {
    const int8x16_t inputs = vreinterpretq_s8_u8(vld1q_u8(x + 4 * i));
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[i]), inputs, 0);
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[i + 1]), inputs, 1);
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[i + 2]), inputs, 2);
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[i + 3]), inputs, 3);
  }
  return sum;
}

#include "kernels/chained_dots.h"
#include "kernels/single_look_ups.h"
#include "kernels/table.h"

}  // namespace

const Kernels& neon_kernels() { return kTable; }

}  // namespace leadout
