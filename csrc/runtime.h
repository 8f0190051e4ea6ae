// What all the operations of one back end share. One thread at a time may use it.
#pragma once

#include <atomic>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace leadout {

// The kernel sets that this processor can run, fastest first.
std::vector<std::string> supported_kernels();

struct Runtime {
  Runtime(const std::string& kernel_set, int threads);

  const FormatKernels& kernels_for(Format format) const { return kernels.formats[int(format)]; }
  // `grid` is entries of `entry_values` magnitudes, each as its index in `levels`. Without a grid
  // the levels are those of the 16 codes.
  void set_codebook(Format format, std::span<const int8_t> levels, std::span<const uint8_t> grid,
                    int entry_values);

  const Kernels& kernels;
  Pool pool;
  Arena weights;
  Workspace workspace;
  // Of the formats that have one. It is set before their first matrix is packed.
  Codebook codebooks[kFormats] = {};
  // Experts multiplied so far, each counted once a call: what a round's cost mostly depends on.
  int64_t experts_read = 0;
  // While it is set, no further block starts. Any thread may set it.
  std::atomic<bool> is_interrupted = false;
};

// One sequence's consecutive rows in a round.
struct Span {
  int32_t first_row;
  int32_t rows;
  int32_t first_position;
  int32_t slot;  // its row of the page tables
};

struct PageTable {
  int pages;
  const int32_t* entries;  // [slots][width], which the owner keeps alive
  int slots, width;

  const int32_t* of(int slot) const { return entries + size_t(slot) * width; }
};

struct Round {
  const Span* spans;
  int sequences;
  int rows;

  // That the spans cover the rows in order, and lie within the table.
  void check(const PageTable& table) const;
};

// Adds its result to the residual stream, [rows][width], in place.
class Block {
 public:
  virtual ~Block() = default;
  virtual int width() const = 0;
  virtual void run(float* hidden, const Round& round) = 0;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace leadout
