#include "nonfinite.h"

#include <algorithm>
#include <cstring>

namespace tierctl {
namespace {

// Counts with vectors that compile to SSE2 or NEON, which every x86-64 or Arm processor has. Only a
// lane with a number's highest bits can match: the other lanes get an impossible pattern.
template <typename Lane>
uint64_t count_in_lanes(FloatFormat format, const std::byte* data, size_t size) {
  typedef Lane Vector __attribute__((vector_size(16)));
  constexpr size_t kLanes = sizeof(Vector) / sizeof(Lane);
  constexpr size_t kStep = 4 * sizeof(Vector);
  constexpr size_t kRound = 63 * kStep;  // An 8-bit counter cannot overflow in this many bytes.

  Vector mask{}, pattern{};
  for (size_t lane = 0; lane < kLanes; ++lane) {
    const bool is_top = (lane + 1) * sizeof(Lane) % format.width == 0;
    mask[lane] = is_top ? format.mask : 0;
    pattern[lane] = is_top ? format.pattern : 1;
  }

  uint64_t count = 0;
  size_t done = 0;
  while (size - done >= kStep) {
    Vector counts{};
    for (const size_t end = done + std::min(kRound, (size - done) / kStep * kStep); done < end;) {
#pragma GCC unroll 4
      for (size_t i = 0; i < kStep; i += sizeof(Vector), done += sizeof(Vector)) {
        Vector values;
        std::memcpy(&values, data + done, sizeof values);
        counts -= (Vector)((values & mask) == pattern);  // A match is all ones, or -1.
      }
    }
    for (size_t lane = 0; lane < kLanes; ++lane) count += counts[lane];
  }
  for (; size - done >= format.width; done += format.width) {
    Lane top;
    std::memcpy(&top, data + done + format.width - sizeof top, sizeof top);
    count += (top & format.mask) == format.pattern;
  }
  return count;
}

}  // namespace

uint64_t count_nonfinite(FloatFormat format, const std::byte* data, size_t size) {
  if (format.width == 0) return 0;
  if (format.width == 1) return count_in_lanes<uint8_t>(format, data, size);
  return count_in_lanes<uint16_t>(format, data, size);
}

}  // namespace tierctl
