#include "pool.h"

#include <chrono>

namespace leadout {
namespace {

// Longer than the gap between two rounds, so that a running stream never pays for a wake-up.
constexpr std::chrono::milliseconds kSpinTime{2};
// After this many spins a thread offers its core, in case whoever it waits for needs it.
constexpr int kSpinsPerYield = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool has_task(uint64_t ticket) { return uint32_t(ticket) < ticket >> 32; }

template <class Condition>
bool spin_briefly(const Condition& met) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (met()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

Pool::Pool(int threads) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::work, this, thread);
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::dispatch(int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  finished_.store(0, std::memory_order_relaxed);
  ticket_.store(uint64_t(count) << 32);
  if (sleepers_.load()) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin_briefly([&] { return finished_.load(std::memory_order_acquire) == count; })) {
  }
}

void Pool::drain(int thread) {
  int done = 0;
  for (uint64_t ticket; has_task(ticket = ticket_.fetch_add(1, std::memory_order_acquire));
       ++done) {
    call_(task_, int(uint32_t(ticket)), thread);
  }
  if (done) finished_.fetch_add(done, std::memory_order_release);
}

void Pool::work(int thread) {
  const auto wanted = [&] { return has_task(ticket_.load()); };
  for (;;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin_briefly(wanted)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (!stopping_ && !wanted()) wake_.wait(lock);
      --sleepers_;
      if (stopping_) return;
      break;
    }
    drain(thread);
  }
}

}  // namespace leadout
