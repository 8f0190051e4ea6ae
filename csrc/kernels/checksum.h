// A checksum that keeps up with the memory, since every expert that is read from disk passes it.
//
// Each lane takes the round of XXH32 over its own words. A round is one-to-one in the state and in
// the word, and so is each step that joins the lanes: a change within one word always shows.

uint64_t checksum(const uint8_t* bytes, size_t count) {
  constexpr int kChains = 8;  // enough to hide the multiplier's latency
  constexpr uint32_t kPrime1 = 2654435761u, kPrime2 = 2246822519u;
  static_assert(kChecksumStep % (kChains * kVectorBytes) == 0);
  Words states[kChains];
  for (Words& state : states) state = Words{} + kPrime1;
  for (const uint8_t* end = bytes + count; bytes < end; bytes += kChains * kVectorBytes) {
    LEADOUT_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const Words sum = states[chain] + load<Words>(bytes + chain * kVectorBytes) * kPrime2;
      states[chain] = (sum << 13 | sum >> 19) * kPrime1;
    }
  }
  uint64_t joined = count;
  for (const Words state : states) {
    for (int lane = 0; lane < kLanes; ++lane) {
      joined = (joined ^ state[lane]) * 0x9e3779b185ebca87u;
      joined ^= joined >> 32;
    }
  }
  return joined;
}
