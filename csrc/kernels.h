// The table of hot loops that each instruction set fills in.
//
// Every kernel gives a row the same bits whatever other rows it is computed with: a reduction
// runs in one fixed order, and only the tiling around it varies.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace leadout {

// Matrices and buffers are padded to this many columns: whole vectors and whole steps of
// activations on every instruction set.
constexpr int kColumnStep = 32;
constexpr int kMaxTileRows = 32;
constexpr int kPageTokens = 32;
// Attention's softmax advances by this many keys, at positions that are multiples of it.
constexpr int kSpanTokens = 4 * kPageTokens;
constexpr int kMostHeadDim = 1024;
constexpr int kDeltaTaps = 4;
constexpr size_t kDiskPageBytes = 4096;

// What the codes of one of ggml's I-quants stand for, or the offsets of an affine format.
struct Codebook {
  // For a grid, each entry's four or eight magnitudes as indices of `levels`. See kernels/grids.h.
  alignas(64) uint16_t entries[1024];
  int8_t levels[16];
  bool has_zero_points;
};

// Where a grid's entry holds its value number `i`.
constexpr int entry_bit(int i) { return i % 2 * 8 + i / 2 % 2 * 4 + i / 4 * 2; }

// One tile of activation rows times consecutive panels of a matrix. A panel is a few output
// rows, interleaved so that each vector lane computes one of them.
struct Product {
  const uint8_t* weights;
  const uint8_t* next;  // the weights that this thread will read afterwards
  const Codebook* codebook;
  int panels;
  int steps;            // along the input dimension
  const uint8_t* tile;  // [steps][rows] encoded activations
  int rows;
  bool accumulate;
  float* out[kMaxTileRows];
  float scales[kMaxTileRows];
};

struct FormatKernels {
  int step_values;   // activations that are encoded together
  int step_bytes;    // once encoded
  int block_values;  // weights in a block, which is a whole number of steps
  int code_bytes;    // of one output's block
  int scale_bytes;
  int tile_rows;
  // Interleaves one panel. `rows` may be too few to fill it; the rest is left zero.
  void (*pack)(const uint8_t* codes, const uint8_t* scales, int rows, int blocks, uint8_t* panel);
  void (*encode)(const float* values, int steps, uint8_t* out, size_t step_stride);
  void (*multiply)(const Product&);
  // The weights of one of a panel's outputs, times `scale`.
  void (*unpack)(const uint8_t* panel, const Codebook&, int output, int blocks, float scale,
                 float* out);
};

// Some queries against one KV head of one sequence.
struct Attend {
  const float* queries;  // [count][head_dim], already scaled
  const int* first_key;  // [count], ascending
  const int* end_key;    // [count], ascending
  int count;
  int head_dim;
  const uint8_t* cache;  // this head's part of page 0
  size_t page_bytes;
  const int32_t* pages;  // by position / kPageTokens
  float* out;            // [count][head_dim], not yet divided by `totals`
  float* peaks;          // [count], the largest score
  float* totals;         // [count], the sum of exp(score - peak)
  float* scratch;
  int last_key;  // that this thread will read before it turns to another head

  static constexpr size_t scratch_size(int count, int head_dim) {
    return count * (kSpanTokens + kColumnStep + head_dim) + kPageTokens * head_dim;
  }
};

// Some rows against one value head of a delta net.
struct Scan {
  const float *queries, *keys;  // [rows][head_dim]
  float* values;                // likewise. They become the results.
  const float *decays, *strengths;
  int rows;
  int head_dim;
  const float* from;  // the state, whose layout is the kernel's own
  float* to;          // it may be the same
  const float* next;  // the state that this thread will read afterwards
};

enum class CacheType : int { kBfloat16, kFp8, kInt8 };

struct CacheKernels {
  size_t (*head_bytes)(int head_dim);  // of one KV head in a page
  float unit;                          // `attend` reads each stored value as value / unit
  void (*store)(const float* key, const float* value, int head_dim, int token, uint8_t* head_page);
  void (*attend)(const Attend&);
};

// Unless a kernel says otherwise, counts are multiples of kColumnStep.
struct Kernels {
  const char* name;
  int panel_outputs;
  FormatKernels formats[kFormats];
  CacheKernels caches[3];  // by CacheType

  void (*widen)(Format, const uint8_t* values, int count, float* out);
  void (*normalize)(const float* values, const float* weight, float epsilon, int count, float* out);
  // Turns channel i with channel i + pairs; `pairs` is any number.
  void (*rotate)(float* values, const float* cosines, const float* sines, int pairs);
  void (*hadamard)(float* values, int count);
  void (*swiglu)(float* gate, const float* up, int count);
  void (*gate_by_sigmoid)(float* values, const float* gates, int count);
  // Over kDeltaTaps rows.
  void (*convolve_silu)(const float* const* rows, const float* weights, size_t weight_stride,
                        int count, float* out);
  void (*scan)(const Scan&);

  float (*peak_magnitude)(const float* values, int count);
  // These overwrite `values`.
  void (*to_nvfp4)(float* values, int count, Format source, float global_scale, uint8_t* codes,
                   uint8_t* scales);
  void (*to_int8)(float* values, int count, int8_t* codes, uint16_t* scales);

  void (*to_q5_0)(const float* values, int count, uint8_t* blocks);
  void (*to_q6_k)(const float* values, int count, uint8_t* blocks);

  // The first index of the largest value, or -1 if there is a NaN or that value is not finite.
  int (*argmax)(const float* values, int count);
  void (*exponentiate)(float* values, int count, float peak, float scale);
  double (*mass_from)(const float* weights, int count, float floor);
  // The index with the largest weight / exponential noise among weights of at least `floor`.
  int (*race)(const float* weights, const int32_t* tokens, int count, float floor, uint64_t key);

  // Of the pages [first, end), of kDiskPageBytes each. The checksums of ranges add up to that of
  // the whole. Each instruction set gives other values.
  uint32_t (*checksum)(const uint8_t* pages, size_t first, size_t end);
};

const Kernels& portable_kernels();
const Kernels& avx2_kernels();
const Kernels& avx512_kernels();
const Kernels& neon_kernels();

}  // namespace leadout
