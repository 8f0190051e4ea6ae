#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace leadout {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t(2) << 20;
constexpr size_t kChunk = size_t(256) << 20;

}  // namespace

Bytes map_bytes(size_t size) {
  const size_t padded = round_up(size, kHugePage) + kHugePage;
  void* base = mmap(nullptr, padded, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(base, padded, MADV_HUGEPAGE);
#endif
  auto* aligned = reinterpret_cast<uint8_t*>(round_up<size_t>(uintptr_t(base), kHugePage));
  return Bytes(aligned, [base, padded](uint8_t*) { munmap(base, padded); });
}

Bytes Arena::take(size_t size) {
  size = round_up(size, kCacheLine);
  if (used_ + size > size_) {
    size_ = std::max(size, kChunk);
    chunk_ = map_bytes(size_);
    used_ = 0;
  }
  used_ += size;
  return Bytes(chunk_, chunk_.get() + used_ - size);
}

void Workspace::reset() {
  if (chunks_.size() > 1) chunks_.erase(chunks_.begin(), chunks_.end() - 1);
  used_ = 0;
}

uint8_t* Workspace::take_bytes(size_t size) {
  size = round_up(size, kCacheLine);
  if (chunks_.empty() || used_ + size > size_) {
    size_ = std::max(2 * (size_ + size), kChunk);
    chunks_.push_back(map_bytes(size_));
    used_ = 0;
  }
  used_ += size;
  return chunks_.back().get() + used_ - size;
}

}  // namespace leadout
