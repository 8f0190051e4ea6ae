// The gated delta net's convolution and recurrence.

void convolve_silu(const float* const* rows, const float* weights, size_t weight_stride, int count,
                   float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats x = {};
    for (int tap = 0; tap < kDeltaTaps; ++tap) {
      x = fused(load<Floats>(rows[tap] + i), load<Floats>(weights + tap * weight_stride + i), x);
    }
    store(out + i, x / (1.0f + exponential(-x)));
  }
}

// A state is blocks of value channels, each as [key channel][kBlock]. Blocks are independent, so
// one stays in the nearest cache while all the rows pass over it. A row reads and writes it once,
// since its pass also sums what the next row's key recalls. The first row's sum has the same order.
void scan(const Scan& scan) {
  constexpr int kBlock = 2 * kLanes;
  const int dim = scan.head_dim;
  for (int column = 0; column < dim; column += kBlock) {
    const float* from = scan.from + column * dim;
    float* to = scan.to + column * dim;
    const float* upcoming = column + kBlock < dim ? from + kBlock * dim : scan.next;
    Floats recalled[2] = {};
    for (int i = 0; i < dim; ++i) {
      for (int half = 0; half < 2; ++half) {
        const Floats state = load<Floats>(from + i * kBlock + half * kLanes);
        recalled[half] = fused(state, splat(scan.keys[i]), recalled[half]);
      }
    }
    for (int row = 0; row < scan.rows; ++row, from = to) {
      const float *query = scan.queries + row * dim, *key = scan.keys + row * dim;
      const float* next_key = row + 1 < scan.rows ? key + dim : key;
      float* values = scan.values + row * dim + column;
      const Floats decay = splat(scan.decays[row]);
      Floats change[2], result[2] = {};
      for (int half = 0; half < 2; ++half) {
        const Floats value = load<Floats>(values + half * kLanes);
        change[half] = (value - decay * recalled[half]) * scan.strengths[row];
        recalled[half] = Floats{};
      }
      const auto pass = [&](bool fetches) LEADOUT_INLINE_LAMBDA {
        _Pragma("GCC unroll 4") for (int i = 0; i < dim; ++i) {
          for (int half = 0; half < 2; ++half) {
            const int at = i * kBlock + half * kLanes;
            if (fetches && half * kVectorBytes % 64 == 0) __builtin_prefetch(upcoming + at);
            const Floats state =
                fused(splat(key[i]), change[half], load<Floats>(from + at) * decay);
            store(to + at, state);
            result[half] = fused(state, splat(query[i]), result[half]);
            recalled[half] = fused(state, splat(next_key[i]), recalled[half]);
          }
        }
      };
      row == 0 ? pass(true) : pass(false);
      for (int half = 0; half < 2; ++half) store(values + half * kLanes, result[half]);
    }
  }
}
