#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace leadout {
namespace {

#if defined(__aarch64__) && defined(__APPLE__)
bool has_dot_products() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
}
#elif defined(__aarch64__)
bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C)) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back(&avx512_kernels());
    }
    sets.push_back(&avx2_kernels());
  }
#elif defined(__aarch64__)
  if (has_dot_products()) sets.push_back(&neon_kernels());
#endif
  sets.push_back(&portable_kernels());
  return sets;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* set : runnable()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

}  // namespace

std::vector<std::string> supported_kernels() {
  std::vector<std::string> names;
  for (const Kernels* set : runnable()) names.push_back(set->name);
  return names;
}

void Round::check(const PageTable& table) const {
  int covered = 0;
  for (const Span& span : std::span(spans, sequences)) {
    require(span.first_row == covered && span.rows > 0 && span.rows <= rows - covered,
            "the spans must follow each other within the rows");
    covered += span.rows;
    require(span.slot >= 0 && span.slot < table.slots && span.first_position >= 0 &&
                span.first_position + span.rows <= int64_t(table.width) * kPageTokens,
            "a sequence lies outside the page table");
  }
  require(covered == rows, "the spans must cover the rows");
}

Runtime::Runtime(const std::string& kernel_set, int threads)
    : kernels(find_kernels(kernel_set)), pool(threads) {
  for (int format = 0; format < kFormats; ++format) {
    codebooks[format].has_zero_points = has_zero_points(Format(format));
  }
}

void Runtime::set_codebook(Format format, std::span<const int8_t> levels,
                           std::span<const uint8_t> grid, int entry_values) {
  Codebook& codebook = codebooks[int(format)] = {};
  require(grid.empty() ? levels.size() == 16
                       : levels.size() <= 8 && (entry_values == 4 || entry_values == 8) &&
                             grid.size() <= entry_values * std::size(codebook.entries),
          "this is no codebook of ggml's");
  for (size_t i = 0; i < std::size(codebook.levels); ++i) {
    const size_t level = grid.empty() ? i : i % 8;
    if (level < levels.size()) codebook.levels[i] = level == i ? levels[level] : -levels[level];
  }
  for (size_t i = 0; i < grid.size(); ++i) {
    codebook.entries[i / entry_values] |= grid[i] << entry_bit(i % entry_values);
  }
}

}  // namespace leadout
