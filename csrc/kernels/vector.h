// Vector types and the operations that need no intrinsic. The including file defines kLanes.
//
// The files in this folder are compiled once per instruction set, inside an unnamed namespace.
// They use no templates of the standard library: the linker could pick the copy that was built
// for a newer processor and use it everywhere.

#define LEADOUT_INLINE inline __attribute__((always_inline))
#define LEADOUT_INLINE_LAMBDA __attribute__((always_inline))
#define LEADOUT_UNROLL _Pragma("GCC unroll 32")
#define LEADOUT_KEEP_LOOP _Pragma("GCC unroll 1")

constexpr int kVectorBytes = 4 * kLanes;
typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef float FourFloats __attribute__((vector_size(16)));
typedef int8_t Levels __attribute__((vector_size(16)));

template <class T>
LEADOUT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LEADOUT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
LEADOUT_INLINE To bits_as(From value) {
  return load<To>(&value);
}

// Subtracting zero keeps the sign of -0, so the compiler drops it and leaves a broadcast.
LEADOUT_INLINE Floats splat(float value) { return value - Floats{}; }
LEADOUT_INLINE Ints splat(int32_t value) { return value - Ints{}; }

template <class T>
LEADOUT_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
LEADOUT_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

LEADOUT_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

LEADOUT_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// 1.5 * 2^23. Floats near it are spaced one apart, so adding it rounds to an integer, and adding
// a small integer to its bits adds that integer to its value.
constexpr float kIntegerBase = 12582912.0f;
constexpr int32_t kIntegerBaseBits = 0x4b400000;

// As the largest of some weight codes, it says that they are any int8 plus kByteBias.
constexpr int kAnyByte = 255;
// And this, that they are any int8 without a bias, and the inputs are from 0 to kLargestInput.
constexpr int kUnsignedInputs = 0;

// Twice the E2M1 values, which makes them integers.
constexpr int8_t kDoubledE2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

LEADOUT_INLINE float half_to_float(uint16_t half) {
  const uint32_t rest = half & 0x7fff;
  const float size = rest < 0x400     ? float(rest) * 0x1p-24f
                     : rest >= 0x7c00 ? bits_as<float>(rest << 13 | 0x7f800000)
                                      : bits_as<float>((rest << 13) + (112 << 23));
  return half & 0x8000 ? -size : size;
}

// Rounds a finite, non-negative value to the nearest code of a small float format, ties to even.
template <int kMantissaBits, int kExponentBias>
LEADOUT_INLINE uint32_t round_to_code(float size) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr float kSmallestNormal = 1.0f / (1 << (kExponentBias - 1));
  const uint32_t bits = bits_as<uint32_t>(size);
  const uint32_t normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const float steps = size * ((1 << kMantissaBits) / kSmallestNormal) + kIntegerBase;
  return size < kSmallestNormal ? bits_as<uint32_t>(steps) - kIntegerBaseBits
                                : normal - ((127 - kExponentBias) << kMantissaBits);
}

LEADOUT_INLINE uint16_t to_half(float size) {
  return round_to_code<10, 15>(smaller(size, 65504.0f));
}
LEADOUT_INLINE uint8_t to_e4m3(float size) { return round_to_code<3, 7>(smaller(size, 448.0f)); }

LEADOUT_INLINE uint16_t to_bfloat(float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// An E4M3 code moved into a half's fields reads as its value / 256, subnormals included.
constexpr float kE4m3Unit = 256.0f;
