// Instructions on integers, bits and predicates.
#pragma once

#include "warp.h"

// The outcomes of a comparison for which a `setp` holds.
struct Relation {
  bool less, equal, greater, unordered;
};

inline Relation relation_of(const Instruction& in) {
  const std::string& name = in.words[1];
  if (name == "num" || name == "nan") {
    return {name == "num", name == "num", name == "num", name == "nan"};
  }
  const bool unordered = name.size() == 3;
  if (name.starts_with("eq")) return {false, true, false, unordered};
  if (name.starts_with("ne")) return {true, false, true, unordered};
  if (name.starts_with("lt") || name == "lo") return {true, false, false, unordered};
  if (name.starts_with("le") || name == "ls") return {true, true, false, unordered};
  if (name.starts_with("gt") || name == "hi") return {false, false, true, unordered};
  if (name.starts_with("ge") || name == "hs") return {false, true, true, unordered};
  in.unsupported();
}

// With a vector on one side, it joins or splits the bits.
inline Step decode_move(const Instruction& in) {
  const Operand &targets = in.operands[0], &sources = in.operands[1];
  if (targets.size() == sources.size()) return lanewise<1>(in, [](Bits a) { return a; });
  const IntegerType part{in.integer().width / int(targets.size() * sources.size()), false};
  return [=](Warp& warp, Mask mask) {
    Register whole = sources.size() == 1 ? warp[sources[0]] : Register{};
    for (size_t i = 0; sources.size() > 1 && i < sources.size(); ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        whole[lane] |= part.read(warp[sources[i]][lane]) << i * part.width;
      }
    }
    for (const int target : targets) {
      warp.set(target, whole, mask);
      for (Bits& bits : whole) bits >>= part.width;
    }
  };
}

// The links of a long multiplication, which sine and cosine use for large angles.
inline Step decode_carried_product(const Instruction& in) {
  if (in.type() != "u32") in.unsupported();
  const int shift = in.has("hi") ? 32 : 0;
  const bool takes_carry = in.name() == "madc", gives_carry = in.has("cc");
  return [=, target = in.scalar(0), a = in.scalar(1), b = in.scalar(2), c = in.scalar(3)](
             Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      const Bits product = Bits{uint32_t(warp[a][lane])} * uint32_t(warp[b][lane]);
      Bits sum = Bits{uint32_t(product >> shift)} + uint32_t(warp[c][lane]);
      if (takes_carry) sum += warp.carry[lane];
      if (gives_carry) warp.carry[lane] = sum >> 32;
      warp[target][lane] = sum;
    });
  };
}

inline Step decode_product(const Instruction& in) {
  if (in.name() == "madc" || in.has("cc")) return decode_carried_product(in);
  const IntegerType type = in.integer();
  const auto with = [&](auto product) {
    if (in.name() == "mul") return lanewise<2>(in, product);
    return lanewise<3>(in, [=](Bits a, Bits b, Bits c) { return product(a, b) + c; });
  };
  if (!in.has("hi")) return with([=](Bits a, Bits b) { return type.read(a) * type.read(b); });
  return with([=](Bits a, Bits b) {
    const auto widen = [&](Bits bits) -> unsigned __int128 {
      return type.is_signed ? __int128{int64_t(type.read(bits))} : __int128{type.read(bits)};
    };
    return Bits(widen(a) * widen(b) >> type.width);
  });
}

inline Step decode_division(const Instruction& in) {
  const IntegerType type = in.integer();
  return lanewise<2>(in, [=, remainder = in.name() == "rem"](Bits left, Bits right) {
    const Bits a = type.read(left), b = type.read(right);
    if (b == 0) return ~Bits{0};
    // Lanes that do not run hold anything, and the host would trap on the least number over -1.
    const Bits quotient = !type.is_signed ? a / b : b == ~Bits{0} ? -a : int64_t(a) / int64_t(b);
    return remainder ? a - quotient * b : quotient;
  });
}

inline Bits permute_bytes(Bits low, Bits high, Bits selectors) {
  const Bits bytes = uint32_t(low) | high << 32;
  Bits result = 0;
  for (int i = 0; i < 4; ++i) {
    const Bits selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

inline Step decode_bits(const Instruction& in) {
  const std::string& name = in.name();
  const IntegerType type = in.integer();
  if (name == "and") return lanewise<2>(in, [](Bits a, Bits b) { return a & b; });
  if (name == "or") return lanewise<2>(in, [](Bits a, Bits b) { return a | b; });
  if (name == "xor") return lanewise<2>(in, [](Bits a, Bits b) { return a ^ b; });
  if (name == "not") return lanewise<1>(in, [](Bits a) { return ~a; });
  if (name == "popc") return lanewise<1>(in, [=](Bits a) { return std::popcount(type.read(a)); });
  if (name == "prmt" && in.words.size() == 2) {
    return lanewise<3>(in, [](Bits a, Bits b, Bits c) { return permute_bytes(a, b, c); });
  }
  if (name == "shl") {
    return lanewise<2>(in, [](Bits a, Bits b) { return uint32_t(b) < 64 ? a << uint32_t(b) : 0; });
  }
  if (name == "shr") {
    return lanewise<2>(in, [=](Bits a, Bits b) {
      const Bits sign = type.is_signed ? -(type.read(a) >> 63) : 0;
      return (uint32_t(b) < 64 ? (type.read(a) ^ sign) >> uint32_t(b) : 0) ^ sign;
    });
  }
  if (name == "shf" && in.has("wrap")) {
    return lanewise<3>(in, [left = in.has("l")](Bits low, Bits high, Bits count) {
      return (uint32_t(low) | high << 32) >> (left ? 32 - count % 32 : count % 32);
    });
  }
  if (name == "bfe") {
    return lanewise<3>(in, [=](Bits a, Bits start, Bits width) {
      const IntegerType field{std::clamp<int>(uint8_t(width), 1, 64), type.is_signed};
      return uint8_t(width) ? field.read(type.read(a) >> start % 64) : 0;
    });
  }
  if (name == "bfi") {
    return lanewise<4>(in, [](Bits field, Bits base, Bits start, Bits width) {
      const Bits mask = ((Bits{1} << width % 64) - 1) << start % 64;
      return (base & ~mask) | (field << start % 64 & mask);
    });
  }
  in.unsupported();
}

inline Step decode_integer(const Instruction& in) {
  const std::string& name = in.name();
  const IntegerType type = in.integer();
  if (name == "mul" || name == "mad" || name == "madc") return decode_product(in);
  if (in.has("cc") || in.has("sat")) in.unsupported();
  if (name == "div" || name == "rem") return decode_division(in);
  if (name == "add") return lanewise<2>(in, [](Bits a, Bits b) { return a + b; });
  if (name == "sub") return lanewise<2>(in, [](Bits a, Bits b) { return a - b; });
  if (name == "neg") return lanewise<1>(in, [](Bits a) { return -a; });
  if (name == "abs") return lanewise<1>(in, [=](Bits a) { return type.read(a) >> 63 ? -a : a; });
  if (name == "min" || name == "max") {
    return lanewise<2>(in, [=, least = name == "min", relu = in.has("relu")](Bits a, Bits b) {
      const Bits chosen = (type.rank(a) < type.rank(b)) == least ? a : b;
      return relu && type.read(chosen) >> 63 ? 0 : chosen;
    });
  }
  if (name == "setp") {
    return lanewise<2>(in, [=, holds = relation_of(in)](Bits left, Bits right) {
      const Bits a = type.rank(left), b = type.rank(right);
      return Bits(((a < b) & holds.less) | ((a == b) & holds.equal) | ((a > b) & holds.greater));
    });
  }
  return decode_bits(in);
}
