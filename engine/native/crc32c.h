// CRC32C, alone or in the same pass as a copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tierctl {

// One implementation. Both functions continue from `crc`, the checksum of the preceding bytes.
struct Kernel {
  const char* name;
  uint32_t (*sum)(uint32_t crc, const std::byte* data, size_t size);
  // Long copies bypass the cache where the processor can; all stores are visible on return.
  uint32_t (*copy)(uint32_t crc, std::byte* to, const std::byte* from, size_t size);
};

// The kernels that this processor can run, fastest first. The last is portable.
const std::vector<Kernel>& kernels();

// The checksum of A followed by B, from the checksum of each.
uint32_t crc32c_combine(uint32_t a, uint32_t b, uint64_t size_of_b);

}  // namespace tierctl
