// `look_up` for instruction sets whose shuffles do not reach far enough. Where they have gathers,
// those are hardly faster, and many times slower under some microcode.

template <int kEntries>
LEADOUT_INLINE Words look_up(const uint16_t* table, Words indices) {
  typedef uint16_t Shorts __attribute__((vector_size(kVectorBytes)));
  typedef uint64_t Longs __attribute__((vector_size(kVectorBytes)));
  // Four indices leave the vector at once. Taking each out, or reading it from memory, costs more.
  const Longs fours = Longs(indices);
  Shorts entries = {};
  LEADOUT_UNROLL
  for (int i = 0; i < 2 * kLanes; ++i) entries[i] = table[uint16_t(fours[i / 4] >> i % 4 * 16)];
  return Words(entries);
}
