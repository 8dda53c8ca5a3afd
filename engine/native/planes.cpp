#include "planes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace tierctl {
namespace {

constexpr size_t kWidest = 8;
constexpr size_t kWindows = 32;
constexpr size_t kWindowSize = 1024;
// A wider element is chosen only if it needs less than this fraction of the bits. More planes look
// slightly better on any sample, but would split text and repeated bytes for no gain.
constexpr double kWorthwhile = 0.97;

using Counts = std::array<std::array<uint32_t, 256>, kWidest>;

double bits_needed(const Counts& counts, size_t width) {
  double bits = 0;
  for (size_t plane = 0; plane < width; ++plane) {
    double total = 0;
    for (size_t value = 0; value < 256; ++value) {
      double count = 0;
      for (size_t place = plane; place < kWidest; place += width) count += counts[place][value];
      if (count > 0) bits -= count * std::log2(count);
      total += count;
    }
    if (total > 0) bits += total * std::log2(total);
  }
  return bits;
}

template <bool kSplit, size_t kWidth>
void transpose(const std::byte* __restrict from, std::byte* __restrict to, size_t size) {
  const size_t count = size / kWidth;
  for (size_t element = 0; element < count; ++element) {
    for (size_t plane = 0; plane < kWidth; ++plane) {
      const size_t joined = element * kWidth + plane, split = plane * count + element;
      to[kSplit ? split : joined] = from[kSplit ? joined : split];
    }
  }
  std::copy(from + count * kWidth, from + size, to + count * kWidth);
}

template <bool kSplit>
void transpose(const std::byte* from, std::byte* to, size_t size, size_t width) {
  switch (width) {
    case 1:
      return transpose<kSplit, 1>(from, to, size);
    case 2:
      return transpose<kSplit, 2>(from, to, size);
    case 4:
      return transpose<kSplit, 4>(from, to, size);
    case 8:
      return transpose<kSplit, 8>(from, to, size);
    default:
      throw std::invalid_argument("an element has 1, 2, 4 or 8 bytes");
  }
}

}  // namespace

size_t guess_width(const std::byte* data, size_t size) {
  Counts counts{};
  const size_t stride = std::max(kWindowSize, size / kWindows);
  for (size_t start = 0; start < size; start += stride) {
    for (size_t at = start; at < std::min(size, start + kWindowSize); ++at) {
      ++counts[at % kWidest][std::to_integer<size_t>(data[at])];
    }
  }
  size_t best = 1;
  double fewest = bits_needed(counts, best);
  for (size_t width = 2; width <= kWidest; width *= 2) {
    if (const double bits = bits_needed(counts, width); bits < kWorthwhile * fewest) {
      best = width;
      fewest = bits;
    }
  }
  return best;
}

void split_planes(const std::byte* data, std::byte* planes, size_t size, size_t width) {
  transpose<true>(data, planes, size, width);
}

void join_planes(const std::byte* planes, std::byte* data, size_t size, size_t width) {
  transpose<false>(planes, data, size, width);
}

}  // namespace tierctl
