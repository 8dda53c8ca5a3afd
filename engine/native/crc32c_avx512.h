// The CRC32C kernel for x86-64 processors with AVX-512 and 512-bit carry-less multiplication.
#pragma once

#include "crc32c.h"

namespace tierctl {

bool has_avx512();

// The three functions of a Kernel. Call them only if `has_avx512` returns true.
uint32_t avx512_sum(uint32_t crc, const std::byte* data, size_t size);
uint32_t avx512_copy(uint32_t crc, std::byte* to, const std::byte* from, size_t size);
void avx512_run(Pass& pass);

}  // namespace tierctl
