// Attention over a cache of int8, with both products in integers.
//
// A head's part of a page is its keys, their scales, its values and their scales. Each token has
// one scale for its key and one for its value. Keys are [token strip][four channels][kStrip][4],
// and values [channel strip][four tokens][kStrip][4], so a lane again computes one output.
//
// A query is rounded to int8 as a whole. Its weights take in the values' scales, and are rounded
// under a scale for each page, so that one large weight does not wipe out a whole span's others.

constexpr int kPageVectors = kPageTokens / kLanes;
// As many as `add_dots` takes at a time: a page's tokens, or so many channels.
constexpr int kDepth = kPageTokens, kDepthVectors = kDepth / 4;

constexpr size_t int8_half_bytes(int head_dim) { return kPageTokens * (head_dim + sizeof(float)); }
size_t int8_head_bytes(int head_dim) { return 2 * int8_half_bytes(head_dim); }

// Scales must be finite, as in the other caches.
void store_int8(const float* key, const float* value, int head_dim, int token, uint8_t* head_page) {
  uint8_t codes[kMostHeadDim];
  const auto round_into = [&](const float* head, uint8_t* half) {
    const float scale = round_to_bytes(head, head_dim, codes).scale;
    store(half + kPageTokens * head_dim + 4 * token, __builtin_isfinite(scale) ? scale : 0.0f);
  };
  round_into(key, head_page);
  uint8_t* keys = head_page + token / kStrip * kStrip * head_dim + token % kStrip * 4;
  for (int i = 0; i < head_dim; i += 4) {
    store(keys + i * kStrip, load<uint32_t>(codes + i) ^ kByteBias * 0x01010101u);
  }
  uint8_t* values = head_page + int8_half_bytes(head_dim);
  round_into(value, values);
  values += token / 4 * 4 * kStrip + token % 4;
  for (int first = 0; first < head_dim; first += kStrip) {
    LEADOUT_UNROLL
    for (int i = 0; i < kStrip; ++i) values[first * kPageTokens + 4 * i] = codes[first + i];
  }
}

// Fetches the next span's pages a few lines at a time, so that memory is busy through all the
// phases of this one, and no burst of requests stalls the core.
struct Lookahead {
  const uint8_t* pages[kSpanPages];
  int bytes, step_bytes, due = 0, fetched = 0;  // of each page

  LEADOUT_INLINE void step() {
    LEADOUT_KEEP_LOOP
    for (due = smaller(due + step_bytes, bytes); fetched < due; fetched += 64) {
      LEADOUT_UNROLL
      for (const uint8_t* page : pages) __builtin_prefetch(page + fetched);
    }
  }
};

// 2^x for x up to 0, to one part in 10,000: a weight keeps 8 bits. It is exactly 1 at 0, and
// exactly 0 from -127 down. A NaN stays one.
LEADOUT_INLINE Floats rough_power_of_two(Floats x) {
  const Floats bounded = larger(splat(-127.0f), x), shifted = bounded + (kIntegerBase + 127);
  const Floats rest = bounded - (shifted - (kIntegerBase + 127));
  Floats series = fused(splat(0.05500893f), rest, splat(0.24221096f));
  series = fused(series, rest, splat(0.69328293f));
  return fused(series, rest, splat(1.0f)) * Floats(Words(shifted) << 23);
}

// A task's queries as int8. A tile's are [head_dim / kDepth][its rows][kDepth].
struct RoundedQueries {
  uint8_t* codes;
  Rounded* scales;  // which make scores powers of two
  float* totals;    // a vector for each
};

// The pages of one span that some query sees.
struct SpanPages {
  const uint8_t* heads[kSpanPages];
  int count, first_key;
};

// Some queries from `first` on, against one span. Its scores and weights stay in the nearest cache.
template <int kRows>
struct SpanTile {
  const Attend& task;
  const RoundedQueries& queries;
  const SpanPages& pages;
  const int first;
  alignas(64) float scores[kRows][kSpanTokens];
  alignas(64) uint8_t weights[kSpanPages][kRows][kPageTokens];
  float weight_scales[kRows][kSpanPages];
  // What each query has gathered so far shrinks by this, as its peak rises.
  float decays[kRows];

  SpanTile(const Attend& task, const RoundedQueries& queries, const SpanPages& pages, int first)
      : task(task), queries(queries), pages(pages), first(first) {}

  __attribute__((noinline)) void score(Lookahead& ahead) {
    const int head_dim = task.head_dim;
    const Rounded* rounded = queries.scales + first;
    LEADOUT_KEEP_LOOP
    for (int token = 0; token < pages.count * kPageTokens; token += kStrip) {
      const uint8_t* page = pages.heads[token / kPageTokens];
      const uint8_t* keys = page + token % kPageTokens * head_dim;
      const uint8_t* codes = queries.codes + first * head_dim;
      Ints sums[kRows][2];
      LEADOUT_UNROLL
      for (int row = 0; row < kRows; ++row) {
        sums[row][0] = sums[row][1] = splat(rounded[row].total);
      }
      LEADOUT_KEEP_LOOP
      for (int left = head_dim; left > 0; left -= kDepth) {
        ahead.step();
        add_dots<kAnyByte, kRows, kDepthVectors>(
            strip_at(keys), codes, kDepth,
            [&](int row, int half) LEADOUT_INLINE_LAMBDA { return sums[row][half]; },
            [&](int row, int half, Ints dot) LEADOUT_INLINE_LAMBDA { sums[row][half] = dot; });
        keys += kDepth * kStrip, codes += kRows * kDepth;
      }
      const uint8_t* key_scales = page + kPageTokens * head_dim + token % kPageTokens * 4;
      const Floats scales[2] = {load<Floats>(key_scales), load<Floats>(key_scales + kVectorBytes)};
      LEADOUT_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats scale = splat(rounded[row].scale);
        LEADOUT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Floats dots = __builtin_convertvector(sums[row][half], Floats);
          store(scores[row] + token + half * kLanes, dots * scales[half] * scale);
        }
      }
    }
  }

  // A peak rises at random, so a branch on that would often be mispredicted.
  LEADOUT_INLINE void raise_peaks() {
    const int tokens = pages.count * kPageTokens;
    LEADOUT_UNROLL
    for (int low = 0; low < kRows; low += 4) {
      const int count = smaller(kRows - low, 4);
      Floats found[4] = {}, falls = {};
      FourFloats before = {};
      LEADOUT_UNROLL
      for (int i = 0; i < count; ++i) {
        const int query = first + low + i;
        found[i] =
            mask_scores(scores[low + i], 0, kSpanTokens, task.first_key[query] - pages.first_key,
                        smaller(task.end_key[query] - pages.first_key, tokens));
        before[i] = task.peaks[query];
      }
      const FourFloats after = larger(before, max_of_each(found));
      store(&falls, before - after);
      const Floats factors = rough_power_of_two(falls);
      __builtin_memcpy(task.peaks + first + low, &after, count * sizeof(float));
      __builtin_memcpy(decays + low, &factors, count * sizeof(float));
    }
  }

  // Pages beyond the span's count are masked, and get weights of zero.
  __attribute__((noinline)) void weigh(Lookahead& ahead) {
    static_assert(kSpanPages == 4);
    raise_peaks();
    const size_t value_scales = int8_head_bytes(task.head_dim) - 4 * kPageTokens;
    Floats tops[kRows][kSpanPages];
    LEADOUT_KEEP_LOOP
    for (int row = 0; row < kRows; ++row) {
      ahead.step();
      float* const totals = queries.totals + (first + row) * kLanes;
      const Floats peak = splat(task.peaks[first + row]);
      Floats total = load<Floats>(totals) * decays[row];
      LEADOUT_UNROLL
      for (int i = 0; i < kSpanPages * kPageVectors; ++i) {
        const int page = i / kPageVectors, within = i % kPageVectors;
        const Floats weight = rough_power_of_two(load<Floats>(scores[row] + i * kLanes) - peak);
        total += weight;
        const Floats scaled =
            weight * load<Floats>(pages.heads[page] + value_scales + within * kVectorBytes);
        store(scores[row] + i * kLanes, scaled);
        tops[row][page] = within ? larger(tops[row][page], scaled) : scaled;
      }
      store(totals, total);
    }
    // The rows go side by side, since each waits long for its largest weights and its division.
    float inverses[kRows][kSpanPages];
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const FourFloats largest = larger(1e-35f - FourFloats{}, max_of_each(tops[row]));
      store(inverses[row], float(kLargestInput) / largest);
      store(weight_scales[row], largest * (1.0f / kLargestInput));
    }
    LEADOUT_KEEP_LOOP
    for (int row = 0; row < kRows; ++row) {
      LEADOUT_UNROLL
      for (int i = 0; i < kSpanPages * kPageVectors; ++i) {
        const int page = i / kPageVectors;
        const Floats rounded = fused(load<Floats>(scores[row] + i * kLanes),
                                     splat(inverses[row][page]), splat(kIntegerBase));
        store_narrow(weights[page][row] + i % kPageVectors * kLanes, Ints(rounded));
      }
    }
  }

  __attribute__((noinline)) void gather(Lookahead& ahead) {
    const int head_dim = task.head_dim, count = pages.count;
    float* const out = task.out + first * head_dim;
    LEADOUT_KEEP_LOOP
    for (int channel = 0; channel < head_dim; channel += kStrip) {
      Floats sums[kRows][2];
      LEADOUT_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        sums[i / 2][i % 2] =
            load<Floats>(out + i / 2 * head_dim + channel + i % 2 * kLanes) * decays[i / 2];
      }
      LEADOUT_KEEP_LOOP
      for (int page = 0; page < count; ++page) {
        ahead.step();
        const uint8_t* values = pages.heads[page] + int8_half_bytes(head_dim);
        add_dots<kUnsignedInputs, kRows, kDepthVectors>(
            strip_at(values + channel * kPageTokens), weights[page][0], kPageTokens,
            [](int, int) LEADOUT_INLINE_LAMBDA { return Ints{}; },
            [&](int row, int half, Ints dot) LEADOUT_INLINE_LAMBDA {
              sums[row][half] = fused(__builtin_convertvector(dot, Floats),
                                      splat(weight_scales[row][page]), sums[row][half]);
            });
      }
      LEADOUT_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        store(out + i / 2 * head_dim + channel + i % 2 * kLanes, sums[i / 2][i % 2]);
      }
    }
  }

  static LEADOUT_INLINE auto strip_at(const uint8_t* from) {
    return [from](int half, int i)
               LEADOUT_INLINE_LAMBDA { return load<Ints>(from + (2 * i + half) * kVectorBytes); };
  }
};

template <int kRows = kInt8AttentionTileRows>
LEADOUT_INLINE void attend_span(const Attend& task, const RoundedQueries& queries,
                                const SpanPages& pages, Lookahead& ahead, int first = 0) {
  for (; first + kRows <= task.count; first += kRows) {
    SpanTile<kRows> tile(task, queries, pages, first);
    tile.score(ahead);
    tile.weigh(ahead);
    tile.gather(ahead);
  }
  if constexpr (kRows > 1) attend_span<kRows - 1>(task, queries, pages, ahead, first);
}

RoundedQueries round_queries(const Attend& task) {
  const int count = task.count, head_dim = task.head_dim;
  auto* codes = reinterpret_cast<uint8_t*>(task.scratch + count * kColumnStep);
  auto* scales = reinterpret_cast<Rounded*>(codes + count * head_dim);
  for (int query = 0; query < count; ++query) {
    uint8_t own[kMostHeadDim];
    const auto [scale, total] = round_to_bytes(task.queries + query * head_dim, head_dim, own);
    scales[query] = {scale * kLog2E, -kByteBias * total};
    const int row = query % kInt8AttentionTileRows,
              rows = smaller(count - query + row, kInt8AttentionTileRows);
    uint8_t* to = codes + (query - row) * head_dim + row * kDepth;
    for (int i = 0; i < head_dim; i += kDepth) __builtin_memcpy(to + i * rows, own + i, kDepth);
  }
  return {codes, scales, task.scratch};
}

void attend_int8(const Attend& task) {
  const int count = task.count, head_dim = task.head_dim, bytes = int8_head_bytes(head_dim);
  const RoundedQueries queries = round_queries(task);
  start_softmax(task, queries.totals);

  const int end_page = (task.end_key[count - 1] + kPageTokens - 1) / kPageTokens;
  const int last_page = task.last_key / kPageTokens;
  const auto head_in = [&](int page) {
    return task.cache + task.pages[smaller(page, last_page)] * task.page_bytes;
  };
  const int tiles = (count + kInt8AttentionTileRows - 1) / kInt8AttentionTileRows;
  // As many as the tiles take in a whole span.
  const int steps = tiles * kSpanPages * 2 * head_dim / kStrip + count;
  for (int begin = task.first_key[0] / kPageTokens, end; begin < end_page; begin = end) {
    end = smaller((begin / kSpanPages + 1) * kSpanPages, end_page);
    SpanPages pages{{}, end - begin, begin * kPageTokens};
    Lookahead ahead{{}, end > last_page ? 0 : bytes, (bytes + steps - 1) / steps};
    for (int i = 0; i < kSpanPages; ++i) {
      pages.heads[i] = head_in(begin + i);
      ahead.pages[i] = head_in(end + i);
    }
    attend_span(task, queries, pages, ahead);
  }
  end_softmax(task, queries.totals);
  for (int query = 0; query < count; ++query) task.peaks[query] /= kLog2E;
}

// The product with a Hadamard matrix, in blocks of the largest power of two that divides `count`.
// It spreads a channel that stands out over all the others, and multiplies dot products by the
// block.
void hadamard(float* values, int count) {
  const int block = count & -count;
  float other[kMostHeadDim];
  for (float* own = values; own < values + count; own += block) {
    float *from = own, *to = other;
    for (int stage = 1; stage < block; stage *= 2) {
      const float* __restrict pairs = from;
      float* __restrict sums = to;
      for (int first = 0; first < block / 2; first += 16) {
        for (int i = first; i < first + 16; ++i) sums[i] = pairs[2 * i] + pairs[2 * i + 1];
        for (int i = first; i < first + 16; ++i)
          sums[block / 2 + i] = pairs[2 * i] - pairs[2 * i + 1];
      }
      to = from, from = sums;
    }
    if (from != own) __builtin_memcpy(own, from, block * sizeof(float));
  }
}
