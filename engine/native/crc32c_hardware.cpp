#include "crc32c_hardware.h"

#if defined(__x86_64__) || defined(__aarch64__)

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "crc32c_math.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#else
#include <arm_acle.h>
#include <arm_neon.h>
#endif

namespace tierctl {
namespace {

constexpr size_t kLine = 64;

#if defined(__x86_64__)
using Sum = uint64_t;  // The instruction's own width, which saves a move after each use.
inline Sum add_word(Sum crc, uint64_t word) { return _mm_crc32_u64(crc, word); }
inline Sum add_byte(Sum crc, uint8_t byte) { return _mm_crc32_u8(crc, byte); }
inline void stream_line(std::byte* to, const std::byte* from) {
  // All loads come first: a load waits for an earlier store to the same offset in any page.
  __m128i line[4];
  for (int i = 0; i < 4; ++i) line[i] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i);
  for (int i = 0; i < 4; ++i) _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, line[i]);
}
inline void finish_streaming() { _mm_sfence(); }
#else
using Sum = uint32_t;
inline Sum add_word(Sum crc, uint64_t word) { return __crc32cd(crc, word); }
inline Sum add_byte(Sum crc, uint8_t byte) { return __crc32cb(crc, byte); }
inline void stream_line(std::byte* to, const std::byte* from) {
  for (size_t i = 0; i < kLine; i += 32) {
    const auto* source = reinterpret_cast<const uint8_t*>(from + i);
    asm volatile("stnp %q1, %q2, [%0]"
                 :
                 : "r"(to + i), "w"(vld1q_u8(source)), "w"(vld1q_u8(source + 16))
                 : "memory");
  }
}
inline void finish_streaming() { asm volatile("dmb ishst" ::: "memory"); }
#endif

inline uint64_t word_at(const std::byte* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
  return word;
}

Sum add_serially(Sum crc, const std::byte* data, size_t size) {
  for (; size >= 8; data += 8, size -= 8) crc = add_word(crc, word_at(data));
  for (; size > 0; ++data, --size) crc = add_byte(crc, std::to_integer<uint8_t>(*data));
  return crc;
}

// The instruction takes three cycles and can start every cycle, so three lanes run side by side.
// Handles as many whole rounds as fit, from `done` on, and advances `done` past them.
template <size_t kLane, bool kCopy>
Sum add_in_lanes(Sum crc, std::byte* to, const std::byte* from, size_t size, size_t& done) {
  static constexpr Shift kPastLane(kLane);
  for (; size - done >= 3 * kLane; done += 3 * kLane) {
    Sum second = 0, third = 0;
    for (size_t line = done; line < done + kLane; line += kLine) {
#pragma GCC unroll 8
      for (size_t i = 0; i < kLine; i += 8) {
        crc = add_word(crc, word_at(from + line + i));
        second = add_word(second, word_at(from + line + i + kLane));
        third = add_word(third, word_at(from + line + i + 2 * kLane));
      }
      if constexpr (kCopy) {
        stream_line(to + line, from + line);
        stream_line(to + line + kLane, from + line + kLane);
        stream_line(to + line + 2 * kLane, from + line + 2 * kLane);
      }
    }
    crc = kPastLane(kPastLane(crc) ^ second) ^ third;
  }
  return crc;
}

// Long lanes prefetch best. They start about a third of a page apart, for the reason given at
// stream_line: lanes that are whole pages apart run ten times slower at some alignments.
template <bool kCopy>
Sum add(Sum crc, std::byte* to, const std::byte* from, size_t size, size_t& done) {
  crc = add_in_lanes<87360, kCopy>(crc, to, from, size, done);
  crc = add_in_lanes<9536, kCopy>(crc, to, from, size, done);
  return add_in_lanes<448, kCopy>(crc, to, from, size, done);
}

Sum copy_serially(Sum crc, std::byte* to, const std::byte* from, size_t size) {
  if (size > 0) std::memcpy(to, from, size);
  return add_serially(crc, to, size);
}

}  // namespace

uint32_t hardware_sum(uint32_t crc, const std::byte* data, size_t size) {
  size_t done = 0;
  const Sum sum = add<false>(~crc, nullptr, data, size, done);
  return ~static_cast<uint32_t>(add_serially(sum, data + done, size - done));
}

uint32_t hardware_copy(uint32_t crc, std::byte* to, const std::byte* from, size_t size) {
  // Streaming stores are fast only when they fill whole cache lines.
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  size_t done = head;
  const Sum sum = add<true>(copy_serially(~crc, to, from, head), to, from, size, done);
  if (done > head) finish_streaming();
  return ~static_cast<uint32_t>(copy_serially(sum, to + done, from + done, size - done));
}

}  // namespace tierctl

#endif
