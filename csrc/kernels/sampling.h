// Passes over one row of logits.

int argmax(const float* values, int count) {
  Floats peaks = splat(-__builtin_inff());
  Ints unordered = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(values + i);
    peaks = larger(peaks, x);
    unordered |= x != x;
  }
  const float peak = max_lanes(peaks);
  if (sum_lanes(unordered) || !__builtin_isfinite(peak)) return -1;
  int index = 0;
  while (!sum_lanes(load<Floats>(values + index) == peak)) index += kLanes;
  while (values[index] != peak) ++index;
  return index;
}

void exponentiate(float* values, int count, float peak, float scale) {
  for (int i = 0; i < count; i += kLanes) {
    store(values + i, exponential((load<Floats>(values + i) - peak) * scale));
  }
}

double mass_from(const float* weights, int count, float floor) {
  // Short runs in FP32 keep the long tail of small weights from being rounded away.
  constexpr int kRun = 512;
  double mass = 0;
  for (int first = 0; first < count; first += kRun) {
    Floats run = {};
    for (int i = first; i < smaller(first + kRun, count); i += kLanes) {
      const Floats x = load<Floats>(weights + i);
      run += x >= floor ? x : Floats{};
    }
    mass += sum_lanes(run);
  }
  return mass;
}

LEADOUT_INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// The noise of a token is -log(1 - u), which is at least u. That bound rules out nearly every
// token without a logarithm.
int race(const float* weights, const int32_t* tokens, int count, float floor, uint64_t key) {
  int winner = -1;
  double best = 0;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(weights + i);
    const Words hashed = mix(mix(load<Words>(tokens + i) ^ uint32_t(key)) + uint32_t(key >> 32));
    const Ints draws = Ints(hashed >> 1);
    const Floats bound = __builtin_convertvector(draws, Floats) * float(best * 0.999 * 0x1p-31);
    const Ints hopeful = (x >= floor) & (x > bound);
    if (!sum_lanes(hopeful)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!hopeful[lane]) continue;
      const double score = x[lane] / -__builtin_log1p(-(draws[lane] + 0.5) * 0x1p-31);
      if (score > best) {
        best = score;
        winner = i + lane;
      }
    }
  }
  return winner;
}
