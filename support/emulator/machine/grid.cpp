// Decoding a kernel, running a grid of its programs, and the functions that Python calls.

#include <span>
#include <sstream>

#include "collectives.h"
#include "floats.h"

namespace {

// The registers that `ptx.SPECIAL_REGISTERS` names, in its order.
enum Special { kThread, kLane, kThreads, kProgram, kPrograms = kProgram + 3 };

enum class Flow { kLanewise, kCollective, kBarrier, kBranch, kReturn };

struct Operation {
  Flow flow;
  Step step = {};
  int target = 0;  // of a branch
  // The register of a predicate, or -1. Lanes run where it equals `guard_value`.
  int guard = -1;
  bool guard_value = true;
};

Operation decode(const Instruction& in) {
  const std::string& name = in.name();
  if (name == "ret") return {Flow::kReturn};
  if (name == "bra") return {Flow::kBranch, {}, in.scalar(0)};
  if (name == "bar" || name == "barrier") {
    if (in.has("warp")) return {Flow::kCollective, [](Warp&, Mask) {}};
    if (!in.has("sync") || in.operands.size() != 1) in.unsupported();
    return {Flow::kBarrier};
  }
  if (name == "shfl") return {Flow::kCollective, decode_shuffle(in)};
  if (name == "redux") return {Flow::kCollective, decode_reduction(in)};
  if (name == "mma") return {Flow::kCollective, decode_mma(in)};
  if (name == "ldmatrix" || name == "stmatrix") {
    return {Flow::kCollective, decode_matrix_transfer(in)};
  }
  if (name == "cp") return {Flow::kLanewise, decode_async_copy(in)};
  if (name == "ld") return {Flow::kLanewise, decode_load(in)};
  if (name == "st") return {Flow::kLanewise, decode_store(in)};
  if (name == "atom" || name == "red") return {Flow::kLanewise, decode_atomic(in)};
  if (name == "mov") return {Flow::kLanewise, decode_move(in)};
  if (name == "cvt") return {Flow::kLanewise, decode_conversion(in)};
  if (name == "selp") {
    return {Flow::kLanewise, lanewise<3>(in, [](Bits a, Bits b, Bits p) { return p & 1 ? a : b; })};
  }
  return {Flow::kLanewise, is_float(in.type()) ? decode_float(in) : decode_integer(in)};
}

struct Kernel {
  std::vector<Operation> operations;
  // The instruction at which the last call failed, and why.
  int at = 0;
  std::string fault;
};

class Launch {
 public:
  Launch(Kernel& kernel, std::span<const Bits> initial, int warps, size_t shared_bytes)
      : kernel_(kernel),
        shared_bytes_(shared_bytes / sizeof(__int128) + 1),
        shared_("shared", reinterpret_cast<uint8_t*>(shared_bytes_.data()), shared_bytes),
        registers_(std::make_unique_for_overwrite<Register[]>(warps * initial.size())) {
    for (int index = 0; index < warps; ++index) {
      Warp& warp =
          warps_.emplace_back(Warp{order_, global, shared_, &registers_[index * initial.size()]});
      for (size_t i = 0; i < initial.size(); ++i) warp[i].fill(initial[i]);
      for (int lane = 0; lane < kLanes; ++lane) {
        warp[kLane][lane] = lane;
        warp[kThread][lane] = index * kLanes + lane;
      }
      warp[kThreads].fill(warps * kLanes);
    }
  }

  void run_grid(const int* grid, bool backwards) {
    const int programs = grid[0] * grid[1] * grid[2];
    for (int turn = 0; turn < programs; ++turn) {
      for (Warp& warp : warps_) {
        for (int axis = 0, rest = backwards ? programs - 1 - turn : turn; axis < 3; ++axis) {
          warp[kProgram + axis].fill(rest % grid[axis]);
          warp[kPrograms + axis].fill(grid[axis]);
          rest /= grid[axis];
        }
      }
      run_program(backwards);
    }
  }

  GlobalMemory global;

 private:
  static constexpr int kEnded = -1;

  void run_program(bool backwards) {
    std::memset(shared_bytes_.data(), kPoison, shared_.size());
    shared_.forget();
    order_.start_program();
    for (Warp& warp : warps_) {
      warp.paths = {{0, kAllLanes}};
      warp.copies.clear();
    }
    const int count = warps_.size();
    for (int stop = 0; stop != kEnded; order_.pass_barrier()) {
      for (int turn = 0; turn < count; ++turn) {
        const int index = backwards ? count - 1 - turn : turn;
        order_.run_warp(index);
        const int reached = run_to_barrier(warps_[index]);
        if (turn > 0 && reached != stop) throw Fault("the warps do not meet at one barrier");
        stop = reached;
      }
    }
  }

  // Returns the barrier's instruction, or `kEnded`.
  int run_to_barrier(Warp& warp) {
    while (!warp.paths.empty()) {
      Path& path = warp.paths.size() == 1 ? warp.paths[0] : choose_path(warp);
      const Operation& operation = kernel_.operations.at(kernel_.at = path.next++);
      const Mask mask = path.lanes & guarded(warp, operation);
      if (mask == 0) continue;
      if (needs_all_lanes(operation) && mask != kAllLanes) {
        throw Fault("only some lanes of a warp reach an instruction that needs all");
      }
      if (operation.flow == Flow::kBarrier) return kernel_.at;
      if (operation.step) {
        operation.step(warp, mask);
        continue;
      }
      path.lanes &= ~mask;
      std::erase_if(warp.paths, [](Path each) { return each.lanes == 0; });
      if (operation.flow == Flow::kBranch) warp.paths.push_back({operation.target, mask});
    }
    return kEnded;
  }

  // Joins lanes that have met. The earliest path goes on, unless it must wait for the others.
  Path& choose_path(Warp& warp) const {
    auto& paths = warp.paths;
    std::ranges::sort(paths, {}, &Path::next);
    for (size_t i = paths.size() - 1; i > 0; --i) {
      if (paths[i].next == paths[i - 1].next) {
        paths[i - 1].lanes |= paths[i].lanes;
        paths.erase(paths.begin() + i);
      }
    }
    const auto free = std::ranges::find_if(
        paths, [&](Path each) { return !needs_all_lanes(kernel_.operations.at(each.next)); });
    return free == paths.end() ? paths[0] : *free;
  }

  static bool needs_all_lanes(const Operation& operation) {
    return operation.flow == Flow::kCollective || operation.flow == Flow::kBarrier;
  }

  static Mask guarded(Warp& warp, const Operation& operation) {
    if (operation.guard < 0) return kAllLanes;
    Mask holds = 0;
    for (int lane = 0; lane < kLanes; ++lane) holds |= (warp[operation.guard][lane] & 1) << lane;
    return operation.guard_value ? holds : ~holds;
  }

  Kernel& kernel_;
  Ordering order_;
  std::vector<__int128> shared_bytes_;  // aligned for the widest access
  Buffer shared_;
  std::unique_ptr<Register[]> registers_;
  std::deque<Warp> warps_;
};

// Returns null, or the fault.
template <class Work>
const char* reporting(Kernel& kernel, Work work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (kernel.fault = error.what()).c_str();
  }
}

}  // namespace

extern "C" {

Kernel* new_kernel() { return new Kernel; }
void delete_kernel(Kernel* kernel) { delete kernel; }
int failed_instruction(const Kernel* kernel) { return kernel->at; }

// `operands` has, for each, its length and then its registers. A length of 0 ends them.
const char* add_instruction(Kernel* kernel, const char* opcode, int guard, bool guard_value,
                            const int* operands) {
  kernel->at = kernel->operations.size();
  return reporting(*kernel, [&] {
    Instruction instruction;
    std::istringstream words(opcode);
    for (std::string word; std::getline(words, word, '.');) instruction.words.push_back(word);
    for (; *operands; operands += 1 + *operands) {
      instruction.operands.emplace_back(operands + 1, operands + 1 + *operands);
    }
    Operation& operation = kernel->operations.emplace_back(decode(instruction));
    operation.guard = guard;
    operation.guard_value = guard_value;
  });
}

// `initial` has each register's value at the start, and `allocations` their addresses and sizes.
// `uses` gets whether each allocation was read, and then whether each was written.
const char* launch(Kernel* kernel, const Bits* initial, int registers, const Bits* allocations,
                   int allocation_count, const int* grid, int warps, int shared_bytes,
                   bool backwards, bool* uses) {
  return reporting(*kernel, [&] {
    Launch launch(*kernel, {initial, size_t(registers)}, warps, shared_bytes);
    for (int i = 0; i < allocation_count; ++i) {
      launch.global.add(allocations[2 * i], allocations[2 * i + 1]);
    }
    launch.run_grid(grid, backwards);
    for (int i = 0; i < allocation_count; ++i) {
      uses[i] = launch.global[i].was_read();
      uses[allocation_count + i] = launch.global[i].was_written();
    }
  });
}

}  // extern "C"
