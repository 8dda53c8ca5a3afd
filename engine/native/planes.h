// Byte planes: the first bytes of all elements, then all second bytes, and so on. Separated
// like this, the exponents of floats compress well even if their mantissas do not.
#pragma once

#include <cstddef>

namespace tierctl {

// Returns the element width (1, 2, 4 or 8) whose planes have the lowest entropy in a sample.
size_t guess_width(const std::byte* data, size_t size);

// Bytes beyond the last whole element stay at the end. Other widths throw std::invalid_argument.
void split_planes(const std::byte* data, std::byte* planes, size_t size, size_t width);
void join_planes(const std::byte* planes, std::byte* data, size_t size, size_t width);

}  // namespace tierctl
