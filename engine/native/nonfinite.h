// Counts NaNs and infinities in the bytes of floating-point numbers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tierctl {

// A number of `width` bytes is a NaN or an infinity if `top & mask == pattern`, where `top` is its
// 16 highest bits, or its only byte. A width of 0 turns counting off.
struct FloatFormat {
  uint16_t width = 0, mask = 0, pattern = 0;
};

// `data` starts at a number, and `size` is a multiple of the width.
uint64_t count_nonfinite(FloatFormat format, const std::byte* data, size_t size);

}  // namespace tierctl
