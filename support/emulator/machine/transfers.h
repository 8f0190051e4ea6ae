// Loads, stores, atomic additions and asynchronous copies.
#pragma once

#include "warp.h"

constexpr uint8_t kPoison = 0xff;  // NaN in every float format, and -1

inline Bits address_of(Warp& warp, const Operand& address, int lane) {
  return warp[address[0]][lane] + warp[address[1]][lane];
}

inline uint32_t shared_offset(Warp& warp, const Operand& address, int lane) {
  return address_of(warp, address, lane);
}

// Gives `visit` the buffer that a lane's address lies in, and its offset there.
class Space {
 public:
  explicit Space(const Instruction& in)
      : global_(in.has("global")), shared_(in.has("shared") || in.has("shared::cta")) {
    if (!global_ && !shared_ && !in.has("local")) in.unsupported();
  }

  template <class Visit>
  void operator()(Warp& warp, const Operand& address, int lane, Visit visit) const {
    const Bits place = address_of(warp, address, lane);
    if (global_) {
      Buffer& buffer = warp.global.holding(place);
      visit(buffer, place - buffer.address());
    } else if (shared_) {
      visit(warp.shared, uint32_t(place));
    } else {
      Buffer local("local", warp.local[lane], Warp::kLocalBytes);
      visit(local, uint32_t(place));
    }
  }

 private:
  bool global_, shared_;
};

inline Step decode_load(const Instruction& in) {
  const IntegerType type = in.integer();
  if (in.has("param")) {
    const Instruction move{in.words, {in.operands[0], in.operands[1]}};
    return lanewise<1>(move, [=](Bits parameter) { return type.read(parameter); });
  }
  return [=, space = Space(in), targets = in.operands[0], address = in.operands[1]](Warp& warp,
                                                                                    Mask mask) {
    const size_t each = type.width / 8, size = each * targets.size();
    for_lanes(mask, [&](int lane) {
      space(warp, address, lane, [&](Buffer& buffer, Bits offset) {
        const uint8_t* bytes = buffer.read(warp.order, offset, size, size);
        for (size_t i = 0; i < targets.size(); ++i) {
          Bits value = 0;
          std::memcpy(&value, bytes + i * each, each);
          warp[targets[i]][lane] = type.read(value);
        }
      });
    });
  };
}

inline Step decode_store(const Instruction& in) {
  const size_t each = in.integer().width / 8;
  return [=, space = Space(in), address = in.operands[0], sources = in.operands[1]](Warp& warp,
                                                                                    Mask mask) {
    for_lanes(mask, [&](int lane) {
      uint8_t bytes[64];
      for (size_t i = 0; i < sources.size(); ++i) {
        std::memcpy(bytes + i * each, &warp[sources[i]][lane], sizeof(Bits));
      }
      space(warp, address, lane, [&](Buffer& buffer, Bits offset) {
        buffer.write(warp.order, offset, bytes, each * sources.size());
      });
    });
  };
}

// Integers only: the order of floating-point additions would change a row's result.
inline Step decode_atomic(const Instruction& in) {
  if (!in.has("add") || !in.has("global") || in.type()[0] == 'f') in.unsupported();
  const bool returns = in.name() == "atom", across_programs = !in.has("cta");
  const bool acquires = across_programs && (in.has("acquire") || in.has("acq_rel"));
  const bool releases = across_programs && (in.has("release") || in.has("acq_rel"));
  const size_t size = in.integer().width / 8;
  return [=, target = in.scalar(0), address = in.operands[returns], term = in.scalar(returns + 1)](
             Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      const Bits place = address_of(warp, address, lane);
      const Buffer& buffer = warp.global.holding(place);
      uint8_t* bytes = buffer.at(place - buffer.address(), size, size);
      Bits before = 0;
      std::memcpy(&before, bytes, size);
      const Bits after = before + warp[term][lane];
      std::memcpy(bytes, &after, size);
      if (returns) warp[target][lane] = before;
      if (acquires) warp.order.acquire(place);
      if (releases) warp.order.release(place);
    });
  };
}

// The destination is poisoned from the issue to the wait, so reading it early shows.
inline Step decode_async_copy(const Instruction& in) {
  if (in.has("commit_group")) return [](Warp& warp, Mask) { ++warp.committed_groups; };
  if (in.has("wait_group")) {
    return [pending = in.scalar(0)](Warp& warp, Mask) {
      auto& copies = warp.copies;
      while (!copies.empty() && copies.front().group + warp[pending][0] < warp.committed_groups) {
        const AsyncCopy& copy = copies.front();
        warp.shared.write(warp.order, copy.offset, copy.bytes.data(), copy.size);
        copies.pop_front();
      }
    };
  }
  if (!in.has("ca") && !in.has("cg")) in.unsupported();
  // Of the size, only so many bytes are read. The others become zero.
  const int size = in.scalar(2), present = in.operands.back()[0];
  return [=, target = in.operands[0], source = in.operands[1]](Warp& warp, Mask mask) {
    std::array<uint8_t, 16> poison;
    poison.fill(kPoison);
    for_lanes(mask, [&](int lane) {
      AsyncCopy copy{
          warp.committed_groups, shared_offset(warp, target, lane), uint32_t(warp[size][lane]), {}};
      if (const uint32_t count = warp[present][lane]) {
        if (count > copy.size) throw Fault("a copy reads more than it writes");
        const Bits place = address_of(warp, source, lane);
        Buffer& buffer = warp.global.holding(place);
        const uint8_t* bytes = buffer.read(warp.order, place - buffer.address(), count, copy.size);
        std::memcpy(copy.bytes.data(), bytes, count);
      }
      warp.shared.write(warp.order, copy.offset, poison.data(), copy.size);
      warp.copies.push_back(copy);
    });
  };
}
