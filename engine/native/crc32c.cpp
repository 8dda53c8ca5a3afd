// The portable CRC32C kernel, and the choice of a kernel at run time.
#include "crc32c.h"

#include <sys/auxv.h>

#include <cstring>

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

std::vector<Kernel> detect() {
  std::vector<Kernel> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) found.push_back({"sse4.2", hardware_sum, hardware_copy});
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) found.push_back({"armv8", hardware_sum, hardware_copy});
#endif
  found.push_back({"portable", portable_sum, portable_copy});
  return found;
}

}  // namespace

const std::vector<Kernel>& kernels() {
  static const std::vector<Kernel> found = detect();
  return found;
}

uint32_t crc32c_combine(uint32_t a, uint32_t b, uint64_t size_of_b) {
  return multiply(a, factor_for(size_of_b)) ^ b;
}

}  // namespace tierctl
