// Builds the kernel table from an instruction set's primitives, which the including file defines:
//
//   kName, kIntegerTileRows, kFloatTileRows
//   kNibbleBias, kByteBias   added to weight codes where the dot product wants them unsigned
//   fused(a, b, c)           a * b + c
//   sum_lanes, max_lanes     for Floats and Ints
//   store_narrow             Ints as bytes
//   load_halves              one vector from FP16
//   load_e4m3_scales         one vector from non-negative E4M3, divided by kE4m3Unit
//   load_e4m3_pair           two vectors from signed E4M3, likewise
//   decode_nibbles           each byte through kDoubledE2m1, plus kNibbleBias
//   dot_nibbles, dot_bytes   adds, per lane, its four bytes of codes[i] times x[4i .. 4i + 3]

#include "kernels/rows.h"

#include "kernels/matmul.h"

#include "kernels/attention.h"
#include "kernels/convert.h"
#include "kernels/sampling.h"

constexpr Kernels kTable = {
    kName,
    kPanelOutputs,
    {format_kernels<Nvfp4>(), format_kernels<Int8>(), format_kernels<Floating<BfloatPairs>>(),
     format_kernels<Floating<Halves>>(), format_kernels<Floating<Singles>>()},
    cache_kernels<BfloatCache>(),
    cache_kernels<Fp8Cache>(),
    widen,
    normalize,
    rotate,
    swiglu,
    peak_magnitude,
    to_nvfp4,
    to_int8,
    argmax,
    exponentiate,
    mass_from,
    race,
};
