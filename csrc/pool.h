// The one thread pool. Workers spin between the phases of a round and sleep when there is none.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace leadout {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(workers_.size()) + 1; }

  // Calls task(index, thread) for every index below `count`; the caller is thread 0. It waits
  // for tasks and never for threads, so a worker that has no core holds nothing up. Tasks must
  // not throw, and one caller at a time may use the pool.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || workers_.empty()) {
      for (int index = 0; index < count; ++index) task(index, 0);
      return;
    }
    dispatch(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);

  void dispatch(int count, const void* task, Call call);
  void drain(int thread);
  void work(int thread);

  // The number of tasks in the high half and the next one to claim in the low half. One addition
  // claims a task and tells whether it exists, and the job cannot change while one is unfinished.
  alignas(64) std::atomic<uint64_t> ticket_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> finished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace leadout
