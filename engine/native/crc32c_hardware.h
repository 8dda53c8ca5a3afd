// The CRC32C kernel for processors with a CRC instruction: x86-64 with SSE4.2, and Armv8.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tierctl {

// A Kernel's `sum` and `copy`. Call them only if the processor has the instruction.
uint32_t hardware_sum(uint32_t crc, const std::byte* data, size_t size);
uint32_t hardware_copy(uint32_t crc, std::byte* to, const std::byte* from, size_t size);

}  // namespace tierctl
