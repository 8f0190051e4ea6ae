// Routed experts on disk, with some of them in slots of memory.
//
// The owner says which experts to keep. Any other stays in its slot until that is needed, the least
// recently used going first. So a kept expert is read once, when it is first wanted.
//
// Whatever is read must give its checksum, and the owner restores an expert that does not.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "runtime.h"

namespace leadout {

class ExpertStore {
 public:
  // Fills an expert's slot, or throws. `error` is the errno of its read, or 0 if the bytes were
  // wrong. It is called in the middle of a round, whose runtime it must not use.
  using Restore = std::function<void(int expert, std::span<uint8_t> slot, int error)>;

  // The file has the experts one after the other, each in the size of its class. Sizes are whole
  // pages, so that reads can bypass the page cache. The store closes the file.
  ExpertStore(const Runtime& runtime, int file, const std::vector<uint32_t>& checksums,
              Restore restore, const std::vector<int>& class_of,
              const std::vector<size_t>& class_bytes, const std::vector<int>& class_slots);
  ~ExpertStore();

  int size() const { return int(experts_.size()); }
  size_t bytes_of(int expert) const { return classes_[experts_[expert].size_class].bytes; }

  // A layer's use of some experts. It starts the reads of all that are missing, as far as there are
  // slots. The experts must be given back in order, which makes room for the later ones.
  class Loan {
   public:
    // With `defers_checks`, the borrower sums the pages of those that are read, as it uses them.
    Loan(ExpertStore& store, std::span<const int> experts, bool defers_checks);
    ~Loan();

    // Null until it has been read.
    uint8_t* find(int expert) const;
    // Until it has been read, or restored.
    void await(int expert) const;
    // Of one that has been found: whether the borrower has to sum its pages.
    bool is_unchecked(int expert) const { return !store_.experts_[expert].is_checked; }
    // False if it was unchecked and `sum` is not its checksum. The loan must then end.
    bool give_back(int expert, uint32_t sum);

   private:
    ExpertStore& store_;
    std::span<const int> experts_;
  };

  // By expert. The owner may use these between rounds, and keeps fewer of a class than it has
  // slots.
  std::vector<uint8_t> kept;
  std::vector<int32_t> routed_rows;
  // Totals.
  int64_t misses = 0, missed_bytes = 0;
  // The benchmark clears this between rounds, to measure what the checksums cost.
  bool checks = true;

 private:
  enum class State : uint8_t { kAbsent, kReading, kPresent, kFailed };

  struct Expert {
    int64_t offset;
    int size_class;
    uint32_t checksum;
    int slot = -1;
    bool lent = false;
    bool is_checked = false;
    State state = State::kAbsent;
    int error = 0;
  };

  struct Slot {
    int expert = -1;
    int64_t last_used = 0;
  };

  struct SizeClass {
    size_t bytes;
    Bytes memory;
    std::vector<Slot> slots;
    std::deque<int> waiting;  // for a slot
  };

  bool is_free(const Slot& slot) const;
  uint8_t* memory_of(const Expert& expert) const;
  void evict(Expert& expert);
  void leave_room(int size_class, std::span<const int> lent);
  void start_reads(SizeClass& size_class);
  void read_forever();

  const Kernels& kernels_;
  int file_;
  Restore restore_;
  std::vector<Expert> experts_;
  std::vector<SizeClass> classes_;
  int64_t loans_ = 0;
  bool defers_checks_ = false;

  // It guards the state, the error and the check of each expert that is being read, and all that
  // follows.
  mutable std::mutex mutex_;
  mutable std::condition_variable queued_, finished_;
  std::deque<int> queue_;
  int unfinished_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> readers_;
};

}  // namespace leadout
