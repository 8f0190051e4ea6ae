// Builds the kernel table from an instruction set's primitives, which the including file defines:
//
//   kName
//   kShortStepTileRows, kLongStepTileRows   for int8 activations in steps of 16 and of 32
//   kShortStepDotRows, kLongStepDotRows     how many of those rows `add_dots` gets at a time
//   kUnrolledIntegerRows     the most heights of integer tiles that have code of their own
//   kFloatTileRows, kAttentionTileRows, kInt8AttentionTileRows
//   kSingleRowStreams        runs of panels that a tile of one row reads side by side
//   kUnsignedCodes           whether the dot product wants weight codes unsigned
//   kByteBias                added to codes that are any int8
//   kLargestInput            under kUnsignedInputs
//   fused(a, b, c)           a * b + c; kFusedRoundsOnce says whether it is really fused
//   sum_lanes, max_lanes     for Floats and Ints
//   max_of_each              the `max_lanes` of four vectors at once
//   store_narrow             the lowest byte of each of the Ints
//   load_bytes               one vector from unsigned bytes
//   load_halves              one vector from FP16
//   load_e4m3_scales         one vector from non-negative E4M3, divided by kE4m3Unit
//   load_e4m3_pair           two vectors from signed E4M3, likewise
//   decode_nibbles           each byte through a table of 16
//   look_up                  each 16 bits through a table of 256 or more. See single_look_ups.h.
//   add_dots                 for some rows of int8 and a step's codes, as code(half, i),
//                            calls finish(row, half, start(row, half) + their dot product).
//                            `kLargest` is kAnyByte, kUnsignedInputs, or the largest code wherever
//                            the dot product wants them unsigned. See chained_dots.h.

#include "kernels/rows.h"

#include "kernels/matmul.h"

#include "kernels/float_formats.h"
#include "kernels/integer_formats.h"

#include "kernels/ggml_blocks.h"
#include "kernels/grids.h"

#include "kernels/affine.h"

#include "kernels/attention.h"
#include "kernels/checksum.h"
#include "kernels/convert.h"
#include "kernels/delta_net.h"
#include "kernels/int8_attention.h"
#include "kernels/sampling.h"

#define LEADOUT_KERNELS(enumerator, name, Weights) format_kernels<Weights>(),

constexpr Kernels kTable = {
    kName,
    kPanelOutputs,
    {LEADOUT_FORMATS(LEADOUT_KERNELS)},
    {cache_kernels<BfloatCache>(),
     cache_kernels<Fp8Cache>(),
     {int8_head_bytes, 1, store_int8, attend_int8}},
    widen,
    normalize,
    rotate,
    hadamard,
    swiglu,
    gate_by_sigmoid,
    convolve_silu,
    scan,
    peak_magnitude,
    to_nvfp4,
    to_int8,
    to_q5_0,
    to_q6_k,
    argmax,
    exponentiate,
    mass_from,
    race,
    checksum,
};
