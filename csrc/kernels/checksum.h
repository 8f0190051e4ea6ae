// A checksum of pages that keeps up with a core's own cache.
//
// Each lane takes the rounds and the final mixing of XXH32 over its own words of a page, from a
// seed that tells its place. All the results are added, so pages may be summed in any order. Every
// step is one-to-one, so a change within one word always shows.

uint32_t checksum(const uint8_t* pages, size_t first, size_t end) {
  constexpr int kChains = 4, kStride = kChains * kVectorBytes;
  constexpr uint32_t kPrime1 = 2654435761u, kPrime2 = 2246822519u, kPrime3 = 3266489917u;
  Words total{};
  for (size_t page = first; page < end; ++page) {
    const uint8_t* bytes = pages + page * kDiskPageBytes;
    Words states[kChains];
    LEADOUT_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      states[chain] = Words(lane_numbers()) + uint32_t((page * kChains + chain) * kLanes + 1);
    }
    for (size_t at = 0; at < kDiskPageBytes; at += kStride) {
      LEADOUT_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        const Words sum = states[chain] + load<Words>(bytes + at + chain * kVectorBytes) * kPrime2;
        states[chain] = (sum << 13 | sum >> 19) * kPrime1;
      }
    }
    LEADOUT_UNROLL
    for (Words state : states) {
      state = (state ^ state >> 15) * kPrime2;
      state = (state ^ state >> 13) * kPrime3;
      total += state ^ state >> 16;
    }
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
  return sum;
}
