// Attention over one KV head's pages.
//
// A head's part of a page holds its keys as [token strip][channel][kStrip] and then its values
// as [channel strip][token][kStrip]. Both products of attention are thus the same loop over one
// stream of strips, with a lane for each output and no sum across lanes.

constexpr int kStrip = 2 * kLanes;
constexpr int kSpanPages = kSpanTokens / kPageTokens;

// Masked tokens of a page are multiplied by zero, and they may be left from another request. So
// nothing but finite values is ever stored, and `Attention::run` answers for the others.
struct BfloatCache : BfloatPairs {
  using Stored = uint16_t;
  static constexpr float kUnit = 1;
  static LEADOUT_INLINE int place(int column) { return column % kLanes * 2 + column / kLanes; }
  static LEADOUT_INLINE Stored narrow(float value) {
    return to_bfloat(larger(smaller(value, 3e38f), -3e38f));
  }
};

struct Fp8Cache : E4m3s {
  using Stored = uint8_t;
  static constexpr float kUnit = kE4m3Unit;
  static LEADOUT_INLINE int place(int column) { return column; }
  static LEADOUT_INLINE Stored narrow(float value) {
    return to_e4m3(__builtin_fabsf(value)) | (bits_as<uint32_t>(value) >> 24 & 0x80);
  }
};

template <class Cache>
void store_token(const float* key, const float* value, int head_dim, int token,
                 uint8_t* head_page) {
  using Stored = typename Cache::Stored;
  Stored* keys = reinterpret_cast<Stored*>(head_page);
  Stored* values = keys + kPageTokens * head_dim + token * kStrip;
  keys += token / kStrip * head_dim * kStrip + Cache::place(token % kStrip);
  for (int first = 0; first < head_dim; first += kStrip) {
    Stored narrow_keys[kStrip], narrow_values[kStrip];
    for (int i = 0; i < kStrip; ++i) narrow_keys[i] = Cache::narrow(key[first + i]);
    for (int i = 0; i < kStrip; ++i) narrow_values[i] = Cache::narrow(value[first + i]);
    LEADOUT_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      keys[(first + i) * kStrip] = narrow_keys[i];
      values[first * kPageTokens + Cache::place(i)] = narrow_values[i];
    }
  }
}

// out[row][strip * kStrip + j] (+)= sum over i of left[row][i] * right[strip][i][j]
struct StripProduct {
  const float* left;
  int left_stride;
  const uint8_t* right;
  const uint8_t* next;  // as large as `right`, and read after it
  int depth;
  int strips;
  float* out;
  int out_stride;
  bool accumulate;
};

template <class Element, int kRows>
__attribute__((noinline)) void multiply_strip_rows(const StripProduct& product) {
  constexpr int kStripBytes = kStrip * Element::kBytes;
  // The steps that read one cache line, and so need one prefetch. Every depth is a multiple.
  constexpr int kLine = kStripBytes < 64 ? 64 / kStripBytes : 1;
  const ptrdiff_t left_stride = product.left_stride;
  const uint8_t* right = product.right;
  const uintptr_t jump = uintptr_t(product.next) - uintptr_t(right);
  for (int strip = 0; strip < product.strips; ++strip) {
    Floats sums[kRows][2];
    float* out = product.out + strip * kStrip;
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float* from = out + row * product.out_stride;
      sums[row][0] = product.accumulate ? load<Floats>(from) : Floats{};
      sums[row][1] = product.accumulate ? load<Floats>(from + kLanes) : Floats{};
    }
    for (const float *left = product.left, *end = left + product.depth; left < end; left += kLine) {
      if constexpr (Element::kBytes < 4) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(right) + jump), 0, 2);
      }
      LEADOUT_UNROLL
      for (int i = 0; i < kLine; ++i, right += kStripBytes) {
        Floats first, second;
        Element::read(right, first, second);
        LEADOUT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats factor = splat(left[row * left_stride + i]);
          sums[row][0] = fused(first, factor, sums[row][0]);
          sums[row][1] = fused(second, factor, sums[row][1]);
        }
      }
    }
    LEADOUT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      store(out + row * product.out_stride, sums[row][0]);
      store(out + row * product.out_stride + kLanes, sums[row][1]);
    }
  }
}

template <class Element, int kRows = kAttentionTileRows>
void multiply_strips(StripProduct product, int rows) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_strip_rows<Element, kRows>(product);
    product.left += kRows * product.left_stride;
    product.out += kRows * product.out_stride;
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_strips<Element, kRows - 1>(product, rows);
  }
}

// With many rows it pays to widen the page once. Widening is exact, so the sums are the same.
template <class Cache>
void multiply_page(StripProduct product, int rows, float* widened) {
  if (rows <= 2 * kAttentionTileRows) return multiply_strips<Cache>(product, rows);
  for (int i = 0; i < product.strips * product.depth * kStrip; i += kStrip) {
    __builtin_prefetch(product.next + i * Cache::kBytes, 0, 2);
    Floats first, second;
    Cache::read(product.right + i * Cache::kBytes, first, second);
    store(widened + i, first);
    store(widened + i + kLanes, second);
  }
  product.right = reinterpret_cast<const uint8_t*>(widened);
  multiply_strips<Singles>(product, rows);
}

// Of one query's scores for columns [begin, end) of a span, only [first, last) stay visible.
// Returns their peak in each lane.
LEADOUT_INLINE Floats mask_scores(float* scores, int begin, int end, int first, int last) {
  if (first > begin || last < end) {
    for (int i = begin; i < end; i += kLanes) {
      const Ints columns = lane_numbers() + i;
      const Ints visible = (columns >= first) & (columns < last);
      store(scores + i, visible ? load<Floats>(scores + i) : splat(-__builtin_inff()));
    }
  }
  Floats peaks = splat(-__builtin_inff());
  for (int i = begin; i < end; i += kLanes) peaks = larger(peaks, load<Floats>(scores + i));
  return peaks;
}

// Turns one query's scores into weights. The columns are as in `mask_scores`.
LEADOUT_INLINE void advance_softmax(float* scores, int begin, int end, int first, int last,
                                    float& peak, float* totals, float* out, int head_dim) {
  const float new_peak = larger(peak, max_lanes(mask_scores(scores, begin, end, first, last)));
  Floats total = load<Floats>(totals);
  if (new_peak != peak) {
    const Floats decay = exponential(splat(peak - new_peak));
    total *= decay;
    for (int i = 0; i < head_dim; i += kLanes) store(out + i, load<Floats>(out + i) * decay);
  }
  peak = new_peak;
  for (int i = begin; i < end; i += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + i) - new_peak);
    store(scores + i, weights);
    total += weights;
  }
  store(totals, total);
}

// `totals` has a vector for each query.
LEADOUT_INLINE void start_softmax(const Attend& task, float* totals) {
  __builtin_memset(task.out, 0, size_t(task.count) * task.head_dim * 4);
  __builtin_memset(totals, 0, size_t(task.count) * kVectorBytes);
  for (int query = 0; query < task.count; ++query) task.peaks[query] = -1e30f;
}

LEADOUT_INLINE void end_softmax(const Attend& task, const float* totals) {
  for (int query = 0; query < task.count; ++query) {
    task.totals[query] = sum_lanes(load<Floats>(totals + query * kLanes));
  }
}

template <class Cache>
void attend(const Attend& task) {
  const int count = task.count, head_dim = task.head_dim;
  float* scores = task.scratch;
  float* totals = scores + count * kSpanTokens;
  float* widened = totals + count * kColumnStep;
  start_softmax(task, totals);

  const int end_page = (task.end_key[count - 1] + kPageTokens - 1) / kPageTokens;
  auto keys = [&](int page) {
    return task.cache + task.pages[smaller(page, end_page - 1)] * task.page_bytes;
  };
  auto values = [&](int page) { return keys(page) + kPageTokens * head_dim * Cache::kBytes; };

  for (int begin = task.first_key[0] / kPageTokens; begin < end_page;) {
    const int span = begin / kSpanPages * kSpanPages;
    const int end = smaller(span + kSpanPages, end_page);
    for (int page = begin; page < end; ++page) {
      multiply_page<Cache>(
          {task.queries, head_dim, keys(page), page + 1 < end ? keys(page + 1) : values(begin),
           head_dim, kPageTokens / kStrip, scores + (page - span) * kPageTokens, kSpanTokens,
           false},
          count, widened);
    }
    for (int query = 0; query < count; ++query) {
      advance_softmax(scores + query * kSpanTokens, (begin - span) * kPageTokens,
                      (end - span) * kPageTokens, task.first_key[query] - span * kPageTokens,
                      task.end_key[query] - span * kPageTokens, task.peaks[query],
                      totals + query * kLanes, task.out + query * head_dim, head_dim);
    }
    for (int page = begin; page < end; ++page) {
      multiply_page<Cache>({scores + (page - span) * kPageTokens, kSpanTokens, values(page),
                            page + 1 < end ? values(page + 1) : keys(end), kPageTokens,
                            head_dim / kStrip, task.out, head_dim, true},
                           count, widened);
    }
    begin = end;
  }
  end_softmax(task, totals);
}

template <class Cache>
constexpr CacheKernels cache_kernels() {
  return {[](int head_dim) { return size_t(2) * kPageTokens * head_dim * Cache::kBytes; },
          Cache::kUnit, store_token<Cache>, attend<Cache>};
}
