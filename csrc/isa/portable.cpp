// Plain C++, for processors that have none of the other instruction sets.

#include "kernels.h"

namespace leadout {
namespace {

constexpr const char* kName = "portable";
constexpr int kLanes = 4;
constexpr int kShortStepTileRows = 4, kLongStepTileRows = 4, kUnrolledIntegerRows = 1;
constexpr int kShortStepDotRows = 1, kLongStepDotRows = 1;
constexpr int kFloatTileRows = 4, kAttentionTileRows = 4, kInt8AttentionTileRows = 4;
constexpr int kSingleRowStreams = 1;
constexpr bool kFusedRoundsOnce = false;
constexpr bool kUnsignedCodes = false;
constexpr int kByteBias = 0, kLargestInput = 127;

#include "kernels/vector.h"

LEADOUT_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

template <class Vector>
LEADOUT_INLINE auto sum_lanes(Vector x) {
  return (x[0] + x[1]) + (x[2] + x[3]);
}

template <class Vector>
LEADOUT_INLINE auto max_lanes(Vector x) {
  return larger(larger(x[0], x[1]), larger(x[2], x[3]));
}

LEADOUT_INLINE FourFloats max_of_each(const Floats (&x)[4]) {
  return FourFloats{max_lanes(x[0]), max_lanes(x[1]), max_lanes(x[2]), max_lanes(x[3])};
}

LEADOUT_INLINE void store_narrow(void* to, Ints x) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<int8_t*>(to)[lane] = x[lane];
}

LEADOUT_INLINE Words load_bytes(const uint8_t* from) {
  return Words{from[0], from[1], from[2], from[3]};
}

LEADOUT_INLINE Floats load_halves(const uint8_t* from) {
  Floats values;
  for (int lane = 0; lane < kLanes; ++lane) {
    values[lane] = half_to_float(load<uint16_t>(from + 2 * lane));
  }
  return values;
}

LEADOUT_INLINE Floats load_e4m3_scales(const uint8_t* from) {
  const Ints codes = Ints(load_bytes(from)), rest = codes & 0x7f;
  const Floats size = rest < 8 ? __builtin_convertvector(rest, Floats) * 0x1p-17f
                               : Floats((rest << 20) + (112 << 23));
  return Floats(Words(size) | Words(codes & 0x80) << 24);
}

LEADOUT_INLINE void load_e4m3_pair(const uint8_t* from, Floats& first, Floats& second) {
  first = load_e4m3_scales(from);
  second = load_e4m3_scales(from + kLanes);
}

__attribute__((noinline)) Ints decode_nibbles(Levels table, Words nibbles) {
  int8_t bytes[kVectorBytes];
  store(bytes, nibbles);
  for (int8_t& byte : bytes) byte = table[byte];
  return load<Ints>(bytes);
}

template <int kLargest, int kCount>
Ints dot_bytes(Ints sum, const Ints (&codes)[kCount], const uint8_t* x) {
  for (int i = 0; i < kCount; ++i) {
    for (int byte = 0; byte < 4; ++byte) {
      sum += (Ints(Words(codes[i]) << (24 - 8 * byte)) >> 24) * int32_t(int8_t(x[4 * i + byte]));
    }
  }
  return sum;
}

#include "kernels/chained_dots.h"
#include "kernels/single_look_ups.h"
#include "kernels/table.h"

}  // namespace

const Kernels& portable_kernels() { return kTable; }

}  // namespace leadout
