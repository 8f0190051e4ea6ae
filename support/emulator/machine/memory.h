// Memory whose every access is checked for its bounds, its alignment and races.
//
// Programs run one after another, and a program's warps take turns from barrier to barrier. Races
// are found all the same, because each byte remembers who last wrote it and who last read it.
#pragma once

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "numbers.h"

struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

// Which earlier accesses are ordered before the running warp. A phase is one program's time
// between two barriers, and a stamp names a phase and a warp. The stamp 0 is before the launch.
class Ordering {
 public:
  using Stamp = uint32_t;

  void start_program() {
    first_phase_ = ++phase_;
    acquiring_.clear();
    acquired_.clear();
  }
  void pass_barrier() {
    ++phase_;
    acquired_.insert(acquired_.end(), acquiring_.begin(), acquiring_.end());
    acquiring_.clear();
  }
  void run_warp(int warp) { now_ = phase_ * kWarps + warp; }

  // One thread makes an atomic operation, so it speaks for the others only across a barrier.
  void release(Bits address) { released_[address].push_back({first_phase_, phase_}); }
  void acquire(Bits address) {
    acquiring_.insert(acquiring_.end(), released_[address].begin(), released_[address].end());
  }

  Stamp now() const { return now_; }
  Stamp with_reader(Stamp readers) const {
    return readers / kWarps == phase_ && readers != now_ ? now_ | (kWarps - 1) : now_;
  }
  bool is_before(Stamp stamp) const {
    const uint32_t phase = stamp / kWarps;
    if (stamp == 0 || stamp == now_ || (phase >= first_phase_ && phase < phase_)) return true;
    return std::ranges::any_of(
        acquired_, [&](Phases each) { return phase >= each.first && phase < each.end; });
  }

 private:
  // The last warp number stands for several readers.
  static constexpr uint32_t kWarps = 64;
  struct Phases {
    uint32_t first, end;
  };

  uint32_t phase_ = 0, first_phase_ = 0;
  Stamp now_ = 0;
  std::map<Bits, std::vector<Phases>> released_;
  std::vector<Phases> acquiring_, acquired_;
};

// One allocation. Its history starts at its first write, so weights cost none.
class Buffer {
 public:
  Buffer(const char* space, uint8_t* bytes, size_t size)
      : space_(space), bytes_(bytes), size_(size) {}

  Bits address() const { return Bits(bytes_); }
  size_t size() const { return size_; }
  bool was_read() const { return was_read_; }
  bool was_written() const { return bool(history_); }
  void forget() { history_.reset(); }

  uint8_t* at(Bits offset, size_t count, size_t alignment) const {
    if (offset > size_ || count > size_ - offset) fail("is out of bounds", offset, count);
    if (Bits(bytes_ + offset) & (alignment - 1)) fail("is misaligned", offset, count);
    return bytes_ + offset;
  }

  const uint8_t* read(const Ordering& order, Bits offset, size_t count, size_t alignment) {
    const uint8_t* bytes = at(offset, count, alignment);
    was_read_ = true;
    if (!history_) return bytes;
    Stamp *writers = history_.get() + offset, *readers = writers + size_;
    for (size_t i = 0; i < count; ++i) {
      const bool judged = i > 0 && writers[i] == writers[i - 1];
      if (!judged && !order.is_before(writers[i])) fail("races with a write", offset, count);
    }
    for (size_t i = 0; i < count; ++i) readers[i] = order.with_reader(readers[i]);
    return bytes;
  }

  // Writing what is already there is no race: Triton has several warps store the same value.
  void write(const Ordering& order, Bits offset, const void* source, size_t count) {
    uint8_t* bytes = at(offset, count, count);
    if (!history_) history_.reset(static_cast<Stamp*>(std::calloc(2 * size_, sizeof(Stamp))));
    Stamp *writers = history_.get() + offset, *readers = writers + size_;
    if (std::memcmp(bytes, source, count) != 0) {
      for (size_t i = 0; i < count; ++i) {
        if (!order.is_before(writers[i])) fail("races with a write", offset, count);
        if (!order.is_before(readers[i])) fail("races with a read", offset, count);
      }
    }
    std::fill_n(writers, count, order.now());
    std::memcpy(bytes, source, count);
  }

 private:
  using Stamp = Ordering::Stamp;
  struct Free {
    void operator()(Stamp* stamps) const { std::free(stamps); }
  };

  [[noreturn]] void fail(const char* fault, Bits offset, size_t count) const {
    throw Fault("the access to " + std::to_string(count) + " bytes at " + std::to_string(offset) +
                " of " + std::to_string(size_) + " in " + space_ + " memory " + fault);
  }

  const char* space_;
  uint8_t* bytes_;
  size_t size_;
  bool was_read_ = false;
  // Each byte's last writer, and then each byte's last readers.
  std::unique_ptr<Stamp[], Free> history_;
};

// A kernel may touch only the allocations that its arguments point into.
class GlobalMemory {
 public:
  void add(Bits address, size_t size) {
    buffers_.emplace_back("global", reinterpret_cast<uint8_t*>(address), size);
  }
  const Buffer& operator[](size_t index) const { return buffers_[index]; }
  Buffer& holding(Bits address) {
    for (Buffer& buffer : buffers_) {
      if (address - buffer.address() < buffer.size()) return buffer;
    }
    throw Fault("the access is out of bounds of every tensor that the kernel was given");
  }

 private:
  std::vector<Buffer> buffers_;
};
