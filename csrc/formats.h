// The weight formats that the kernels multiply. This list makes the enum, its Python names and each
// instruction set's table.
#pragma once

// The same kernels serve both kinds of offset.
#define LEADOUT_AFFINE_GROUPS(X, kind, name, bits)             \
  X(kind##bits##By32, name #bits "_BY_32", Affine<bits>::By32) \
  X(kind##bits##By64, name #bits "_BY_64", Affine<bits>::By64) \
  X(kind##bits##By128, name #bits "_BY_128", Affine<bits>::By128)
#define LEADOUT_AFFINE(X, kind, name)     \
  LEADOUT_AFFINE_GROUPS(X, kind, name, 2) \
  LEADOUT_AFFINE_GROUPS(X, kind, name, 3) \
  LEADOUT_AFFINE_GROUPS(X, kind, name, 4) \
  LEADOUT_AFFINE_GROUPS(X, kind, name, 5) \
  LEADOUT_AFFINE_GROUPS(X, kind, name, 6) \
  LEADOUT_AFFINE_GROUPS(X, kind, name, 8)

// Each row is an enumerator, its name, and its class in kernels/. One of ggml's types that stays as
// the file has it is found by its name in `leadout.quant.formats`, in capitals.
#define LEADOUT_FORMATS(X)                        \
  X(kNvfp4, "NVFP4", Nvfp4)                       \
  X(kInt4, "INT4", Int4)                          \
  X(kInt8, "INT8", Int8)                          \
  X(kAffineInt4, "AFFINE_INT4", AffineInt4)       \
  X(kAffineInt8, "AFFINE_INT8", AffineInt8)       \
  X(kQ41, "Q4_1", Ggml<Q41>)                      \
  X(kQ50, "Q5_0", Ggml<Q50>)                      \
  X(kQ51, "Q5_1", Ggml<Q51>)                      \
  X(kIq4Nl, "IQ4_NL", Ggml<Iq4Nl>)                \
  X(kMxfp4, "MXFP4", Ggml<Mxfp4>)                 \
  X(kQ2K, "Q2_K", Ggml<Q2K>)                      \
  X(kQ3K, "Q3_K", Ggml<Q3K>)                      \
  X(kQ4K, "Q4_K", Ggml<Q4K>)                      \
  X(kQ5K, "Q5_K", Ggml<Q5K>)                      \
  X(kQ6K, "Q6_K", Ggml<Q6K>)                      \
  X(kIq4Xs, "IQ4_XS", Ggml<Iq4Xs>)                \
  X(kIq2Xxs, "IQ2_XXS", Grid<Iq2Xxs>)             \
  X(kIq2Xs, "IQ2_XS", Grid<Iq2Xs>)                \
  X(kIq2S, "IQ2_S", Grid<Iq2S>)                   \
  X(kIq3Xxs, "IQ3_XXS", Grid<Iq3Xxs>)             \
  X(kIq3S, "IQ3_S", Grid<Iq3S>)                   \
  LEADOUT_AFFINE(X, kOffset, "OFFSET")            \
  LEADOUT_AFFINE(X, kZeroPoint, "ZERO_POINT")     \
  X(kFp8By32, "FP8_BY_32", Fp8<32>)               \
  X(kFp8By128, "FP8_BY_128", Fp8<128>)            \
  X(kBfloat16, "BFLOAT16", Floating<BfloatPairs>) \
  X(kFloat16, "FLOAT16", Floating<Halves>)        \
  X(kFloat32, "FLOAT32", Floating<Singles>)

namespace leadout {

#define LEADOUT_ENUMERATOR(enumerator, name, Weights) enumerator,
enum class Format : int { LEADOUT_FORMATS(LEADOUT_ENUMERATOR) };
#undef LEADOUT_ENUMERATOR

#define LEADOUT_NAME(enumerator, name, Weights) name,
constexpr const char* kFormatNames[] = {LEADOUT_FORMATS(LEADOUT_NAME)};
#undef LEADOUT_NAME

constexpr int kFormats = sizeof(kFormatNames) / sizeof(*kFormatNames);

constexpr bool has_zero_points(Format format) {
  return format >= Format::kZeroPoint2By32 && format <= Format::kZeroPoint8By128;
}

// Whether a format is plain floating-point values, with no scales.
constexpr bool is_plain(Format format) {
  return format == Format::kBfloat16 || format == Format::kFloat16 || format == Format::kFloat32;
}

}  // namespace leadout
