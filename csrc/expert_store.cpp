#include "expert_store.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace leadout {
namespace {

// They mostly wait for the disk, which needs several requests at once to reach its rate.
constexpr int kReaders = 8;

// 0, or what went wrong.
int read_whole(int file, uint8_t* to, size_t bytes, int64_t offset) {
  while (bytes) {
    const ssize_t count = pread(file, to, bytes, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count ? errno : ENODATA;
    to += count, bytes -= count, offset += count;
  }
  return 0;
}

}  // namespace

ExpertStore::ExpertStore(const Runtime& runtime, int file, const std::vector<uint32_t>& checksums,
                         Restore restore, const std::vector<int>& class_of,
                         const std::vector<size_t>& class_bytes,
                         const std::vector<int>& class_slots)
    : kept(class_of.size()),
      routed_rows(class_of.size()),
      kernels_(runtime.kernels),
      file_(file),
      restore_(std::move(restore)) {
  for (size_t i = 0; i < class_bytes.size(); ++i) {
    require(class_slots.at(i) > 0, "each size of expert needs a slot");
    require(class_bytes[i] % kDiskPageBytes == 0, "an expert must be whole pages");
    classes_.push_back({class_bytes[i],
                        map_bytes(class_bytes[i] * class_slots[i]),
                        std::vector<Slot>(class_slots[i]),
                        {}});
  }
  int64_t offset = 0;
  for (const int size_class : class_of) {
    experts_.push_back({offset, size_class, checksums.at(experts_.size())});
    offset += classes_.at(size_class).bytes;
  }
  for (int i = 0; i < kReaders; ++i) readers_.emplace_back(&ExpertStore::read_forever, this);
}

ExpertStore::~ExpertStore() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  for (std::thread& reader : readers_) reader.join();
  close(file_);
}

ExpertStore::Loan::Loan(ExpertStore& store, std::span<const int> experts, bool defers_checks)
    : store_(store), experts_(experts) {
  ++store.loans_;
  store.defers_checks_ = defers_checks;
  bool all_present = true;
  for (const int index : experts) {
    store.experts_[index].lent = true;
    all_present &= store.experts_[index].slot >= 0;
  }
  if (all_present) return;
  for (size_t size_class = 0; size_class < store.classes_.size(); ++size_class) {
    store.leave_room(int(size_class), experts);
  }
  for (const int index : experts) {
    const Expert& expert = store.experts_[index];
    if (expert.slot < 0) store.classes_[expert.size_class].waiting.push_back(index);
  }
  for (SizeClass& size_class : store.classes_) store.start_reads(size_class);
}

// After a failure, other reads may still be writing to their slots.
ExpertStore::Loan::~Loan() {
  for (SizeClass& size_class : store_.classes_) size_class.waiting.clear();
  std::unique_lock lock(store_.mutex_);
  store_.finished_.wait(lock, [&] { return store_.unfinished_ == 0; });
  for (const int index : experts_) {
    Expert& expert = store_.experts_[index];
    expert.lent = false;
    if (expert.slot >= 0 && !expert.is_checked) store_.evict(expert);
  }
}

uint8_t* ExpertStore::Loan::find(int index) const {
  const Expert& expert = store_.experts_[index];
  std::lock_guard lock(store_.mutex_);
  return expert.state == State::kPresent ? store_.memory_of(expert) : nullptr;
}

void ExpertStore::Loan::await(int index) const {
  Expert& expert = store_.experts_[index];
  require(expert.slot >= 0, "so many experts are kept that no slot is left");
  std::unique_lock lock(store_.mutex_);
  store_.finished_.wait(lock, [&] { return expert.state != State::kReading; });
  if (expert.state != State::kFailed) return;
  lock.unlock();
  store_.restore_(index, {store_.memory_of(expert), store_.bytes_of(index)}, expert.error);
  lock.lock();
  expert.state = State::kPresent;
  expert.is_checked = true;
}

bool ExpertStore::Loan::give_back(int index, uint32_t sum) {
  Expert& expert = store_.experts_[index];
  if (!expert.is_checked && sum != expert.checksum) return false;
  expert.is_checked = true;
  SizeClass& size_class = store_.classes_[expert.size_class];
  expert.lent = false;
  size_class.slots[expert.slot].last_used = store_.loans_;
  if (!store_.kept[index]) store_.start_reads(size_class);
  return true;
}

bool ExpertStore::is_free(const Slot& slot) const {
  return slot.expert < 0 || !(kept[slot.expert] || experts_[slot.expert].lent);
}

uint8_t* ExpertStore::memory_of(const Expert& expert) const {
  const SizeClass& size_class = classes_[expert.size_class];
  return size_class.memory.get() + expert.slot * size_class.bytes;
}

void ExpertStore::evict(Expert& expert) {
  classes_[expert.size_class].slots[expert.slot] = {};
  expert.slot = -1;
  expert.state = State::kAbsent;
}

// Missing experts that are kept never give their slots back, and the others need one to pass
// through. Where later experts hold all of those, the last of them are read again.
void ExpertStore::leave_room(int size_class, std::span<const int> lent) {
  int needed = 0;
  bool any_passing = false;
  for (const int index : lent) {
    if (experts_[index].size_class != size_class || experts_[index].slot >= 0) continue;
    needed += kept[index];
    any_passing |= !kept[index];
  }
  if (!needed && !any_passing) return;
  const std::vector<Slot>& slots = classes_[size_class].slots;
  auto free = std::count_if(slots.begin(), slots.end(), [&](Slot slot) { return is_free(slot); });
  for (auto index = lent.rbegin(); index != lent.rend() && free < needed + any_passing; ++index) {
    Expert& expert = experts_[*index];
    if (expert.size_class != size_class || expert.slot < 0 || kept[*index]) continue;
    evict(expert);
    ++free, any_passing = true;
  }
}

void ExpertStore::start_reads(SizeClass& size_class) {
  for (; !size_class.waiting.empty(); size_class.waiting.pop_front()) {
    Slot* oldest = nullptr;
    for (Slot& slot : size_class.slots) {
      if ((!oldest || slot.last_used < oldest->last_used) && is_free(slot)) oldest = &slot;
    }
    if (!oldest) return;
    const int index = size_class.waiting.front();
    ++misses, missed_bytes += size_class.bytes;
    {
      std::lock_guard lock(mutex_);
      if (oldest->expert >= 0) evict(experts_[oldest->expert]);
      *oldest = {index, loans_};
      experts_[index].slot = int(oldest - size_class.slots.data());
      experts_[index].state = State::kReading;
      queue_.push_back(index);
      ++unfinished_;
    }
    queued_.notify_one();
  }
}

void ExpertStore::read_forever() {
  std::unique_lock lock(mutex_);
  for (;;) {
    queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    Expert& expert = experts_[queue_.front()];
    queue_.pop_front();
    lock.unlock();
    uint8_t* slot = memory_of(expert);
    const size_t bytes = classes_[expert.size_class].bytes;
    const int error = read_whole(file_, slot, bytes, expert.offset);
    const bool is_deferred = checks && defers_checks_;
    const bool is_sound =
        !error && (!checks || is_deferred ||
                   kernels_.checksum(slot, 0, bytes / kDiskPageBytes) == expert.checksum);
    lock.lock();
    expert.error = error;
    expert.state = is_sound ? State::kPresent : State::kFailed;
    expert.is_checked = is_sound && !is_deferred;
    --unfinished_;
    finished_.notify_one();
  }
}

}  // namespace leadout
