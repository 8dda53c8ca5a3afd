// The portable CRC32C kernel, and the choice of a kernel at run time.
#include "crc32c.h"

#include <sys/auxv.h>

#include <algorithm>
#include <cstring>

#include "crc32c_avx512.h"
#include "crc32c_hardware.h"
#include "crc32c_math.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the stored format is little-endian");

namespace tierctl {

namespace {

constexpr Shift kPastByte(1), kPastWord(4);

uint32_t portable_sum(uint32_t crc, const std::byte* data, size_t size) {
  crc = ~crc;
  for (; size >= 4; data += 4, size -= 4) {
    uint32_t word;
    std::memcpy(&word, data, 4);
    crc = kPastWord(crc ^ word);
  }
  for (; size > 0; ++data, --size) crc = kPastByte(crc ^ std::to_integer<uint32_t>(*data));
  return ~crc;
}

uint32_t portable_copy(uint32_t crc, std::byte* to, const std::byte* from, size_t size) {
  if (size > 0) std::memcpy(to, from, size);
  return portable_sum(crc, to, size);
}

// Runs a pass as separate loops, over blocks that stay in the cache from one loop to the next.
template <auto kSum, auto kCopy>
void run_in_blocks(Pass& pass) {
  constexpr size_t kBlock = size_t{256} << 10;
  for (size_t at = 0; at < pass.size; at += kBlock) {
    const std::byte* const from = pass.from + at;
    const size_t size = std::min(kBlock, pass.size - at);
    pass.crc = pass.to ? kCopy(pass.crc, pass.to + at, from, size) : kSum(pass.crc, from, size);
    pass.nonfinite += count_nonfinite(pass.format, from, size);
    if (pass.other) pass.other_crc = kSum(pass.other_crc, pass.other + at, size);
  }
}

template <auto kSum, auto kCopy>
Kernel kernel_of(const char* name) {
  return {name, kSum, kCopy, run_in_blocks<kSum, kCopy>};
}

std::vector<Kernel> detect() {
  std::vector<Kernel> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) {
    if (has_avx512()) found.push_back({"avx512", avx512_sum, avx512_copy, avx512_run});
    found.push_back(kernel_of<hardware_sum, hardware_copy>("sse4.2"));
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) {
    found.push_back(kernel_of<hardware_sum, hardware_copy>("armv8"));
  }
#endif
  found.push_back(kernel_of<portable_sum, portable_copy>("portable"));
  return found;
}

}  // namespace

const std::vector<Kernel>& kernels() {
  static const std::vector<Kernel> found = detect();
  return found;
}

uint32_t crc32c_combine(uint32_t a, uint32_t b, uint64_t size_of_b) {
  return past_zero_bytes(a, size_of_b) ^ b;
}

}  // namespace tierctl
