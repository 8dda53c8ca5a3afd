// CRC32C, alone or in the same pass as a copy and a count of NaNs and infinities.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "nonfinite.h"

namespace tierctl {

// One pass over `size` bytes that copies, checksums and counts. The checksums and the count
// continue from their initial values.
struct Pass {
  std::byte* to;  // Null if there is nothing to copy.
  const std::byte* from;
  size_t size;
  uint32_t crc;
  FloatFormat format{};
  uint64_t nonfinite = 0;
  // If not null, `size` other bytes that are only checksummed. Reading the two ranges in one loop
  // is faster than reading one after the other.
  const std::byte* other = nullptr;
  uint32_t other_crc = 0;
};

// One implementation. `sum` and `copy` continue from `crc`, the checksum of the preceding bytes.
struct Kernel {
  const char* name;
  uint32_t (*sum)(uint32_t crc, const std::byte* data, size_t size);
  // Long copies bypass the cache where the processor can; all stores are visible on return.
  uint32_t (*copy)(uint32_t crc, std::byte* to, const std::byte* from, size_t size);
  void (*run)(Pass& pass);
};

// The kernels that this processor can run, fastest first. The last is portable.
const std::vector<Kernel>& kernels();

// The checksum of A followed by B, from the checksum of each.
uint32_t crc32c_combine(uint32_t a, uint32_t b, uint64_t size_of_b);

}  // namespace tierctl
