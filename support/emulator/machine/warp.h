// A warp's state, and an instruction before and after it is decoded.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <string_view>

#include "memory.h"

constexpr int kLanes = 32;
using Mask = uint32_t;
constexpr Mask kAllLanes = ~Mask{0};
using Register = std::array<Bits, kLanes>;

template <class Visit>
void for_lanes(Mask mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

// A `cp.async` that has been issued. It lands only when it is waited for.
struct AsyncCopy {
  uint32_t group, offset, size;
  std::array<uint8_t, 16> bytes;
};

// Lanes that are at the same instruction.
struct Path {
  int next;
  Mask lanes;
};

struct Warp {
  static constexpr size_t kLocalBytes = 256;

  Ordering& order;
  GlobalMemory& global;
  Buffer& shared;
  Register* registers;
  std::vector<Path> paths = {};
  std::deque<AsyncCopy> copies = {};
  uint32_t committed_groups = 0;
  Register carry = {};
  alignas(16) uint8_t local[kLanes][kLocalBytes] = {};

  Register& operator[](int index) { return registers[index]; }
  void set(int index, const Register& values, Mask mask) {
    if (mask == kAllLanes) {
      registers[index] = values;
    } else {
      for_lanes(mask, [&](int lane) { registers[index][lane] = values[lane]; });
    }
  }
};

// Constants and parameters are registers too. An address is a base and an offset.
using Operand = std::vector<int>;

struct Instruction {
  // The opcode, split at its dots.
  std::vector<std::string> words;
  std::vector<Operand> operands;

  const std::string& name() const { return words.front(); }
  // With `back` at 1, the type before the last: a conversion's result.
  const std::string& type(int back = 0) const { return words[words.size() - 1 - back]; }
  bool has(std::string_view word) const { return std::ranges::find(words, word) != words.end(); }
  int scalar(size_t index) const { return operands.at(index).at(0); }
  IntegerType integer(int back = 0) const {
    const std::string& name = type(back);
    return name == "pred" ? IntegerType{1, false}
                          : IntegerType{std::stoi(name.substr(1)), name[0] == 's'};
  }
  [[noreturn]] void unsupported() const { throw Fault("the emulator lacks this instruction"); }
};

using Step = std::function<void(Warp&, Mask)>;

// The first operand becomes `compute` of the next `kSources`, in each lane.
template <int kSources, class Compute>
Step lanewise(const Instruction& instruction, Compute compute) {
  if (instruction.operands.size() != 1 + kSources) instruction.unsupported();
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>)->Step {
    const std::array<int, kSources> sources{instruction.scalar(1 + kIndex)...};
    return [=, target = instruction.scalar(0)](Warp& warp, Mask mask) {
      Register results;
      for (int lane = 0; lane < kLanes; ++lane) {
        results[lane] = compute(warp[sources[kIndex]][lane]...);
      }
      warp.set(target, results, mask);
    };
  }
  (std::make_index_sequence<kSources>());
}
