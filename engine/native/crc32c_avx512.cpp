#include "crc32c_avx512.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include "crc32c_hardware.h"
#include "crc32c_math.h"

// Set for each function and not for the file, so that inline functions from headers stay portable.
#define AVX512 __attribute__((target("avx512f,avx512bw,vpclmulqdq")))

namespace tierctl {
namespace {

constexpr size_t kLine = 64, kLines = 4, kStep = kLines * kLine;
constexpr size_t kShort = 2048;  // Below this, the vector loop costs more than it saves.
// From this size on, a range is read in kLines parts at once, since the processor then prefetches
// more. Below it, combining the parts' checksums costs more than that saves.
constexpr size_t kLong = 64 << 10;

// The factors that fold a cache line forward by `kBytes`.
template <size_t kBytes>
AVX512 __m512i fold_factors() {
  // Multiplying two bit-reflected words adds a factor of x^33, which these exponents cancel.
  constexpr int64_t kLow = power_of_x(8 * kBytes + 64 - 33), kHigh = power_of_x(8 * kBytes - 33);
  return _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);
}

// A running checksum, folded into kLines cache lines that have the same CRC remainder as the input.
// The lines of one step are `stride` bytes apart.
class Remainder {
 public:
  AVX512 Remainder(uint32_t crc, size_t stride)
      : seed_(_mm512_maskz_set1_epi32(1, ~crc)),
        factors_(stride == kLine ? fold_factors<kStep>() : fold_factors<kLine>()),
        gap_(stride - kLine) {
    for (__m512i& line : lines_) line = _mm512_setzero_si512();
  }

  // Folds cache line `number` of the state forward by one step, and XORs `data` into it.
  AVX512 void add(size_t number, __m512i data) {
    if (number == 0) {
      data ^= seed_;
      seed_ = _mm512_setzero_si512();
    }
    __m512i& line = lines_[number];
    line = _mm512_clmulepi64_epi128(line, factors_, 0x00) ^
           _mm512_clmulepi64_epi128(line, factors_, 0x11) ^ data;
  }

  AVX512 uint32_t crc() const {
    alignas(kLine) std::byte bytes[kStep];
#pragma GCC unroll 4
    for (size_t i = 0; i < kLines; ++i) _mm512_store_si512(bytes + i * kLine, lines_[i]);
    const uint32_t past_gap = power_of_x(8 * gap_);
    uint32_t remainder = 0;
    for (size_t at = 0; at < kStep; at += kLine) {
      remainder = ~hardware_sum(~multiply(past_gap, remainder), bytes + at, kLine);
    }
    return ~remainder;
  }

 private:
  __m512i seed_, factors_, lines_[kLines];
  size_t gap_;
};

// A fast test of the highest byte of each number. It matches every NaN and infinity, but only the
// very largest finite numbers, so a tensor rarely needs the exact count.
class NonfiniteFilter {
 public:
  // The first line starts `skew` bytes after the start of a number.
  AVX512 NonfiniteFilter(FloatFormat format, size_t skew) : lowest_(_mm512_set1_epi8(1)) {
    uint64_t mask = 0, pattern = 0;
    const int shift = format.width > 1 ? 8 : 0;
    for (size_t i = 0; i < 8; ++i) {
      const bool is_top = format.width > 0 && ((skew + i + 1) & (format.width - 1)) == 0;
      mask |= uint64_t(is_top ? format.mask >> shift : 0) << 8 * i;
      pattern |= uint64_t(is_top ? format.pattern >> shift : 1) << 8 * i;
    }
    mask_ = _mm512_set1_epi64(mask);
    pattern_ = _mm512_set1_epi64(pattern);
  }

  AVX512 void add(__m512i data) { lowest_ = _mm512_min_epu8(lowest_, (data & mask_) ^ pattern_); }
  AVX512 bool has_match() const { return _mm512_testn_epi8_mask(lowest_, lowest_) != 0; }

 private:
  __m512i mask_, pattern_, lowest_;
};

// Processes `begin` to `end` in steps of kStep bytes. Returns whether the filter had a match.
template <bool kCopy, bool kFilter, bool kOther>
AVX512 bool run_steps(Pass& pass, size_t begin, size_t end) {
  std::byte* const to = pass.to;
  const std::byte *const from = pass.from, *const other = pass.other;
  const bool in_parts = end - begin >= kLong;
  const size_t stride = in_parts ? (end - begin) / kLines : kLine;
  const size_t advance = in_parts ? kLine : kStep;
  Remainder remainder(pass.crc, stride), other_remainder(pass.other_crc, stride);
  NonfiniteFilter filter(pass.format, begin);
  for (size_t at = begin; at + (kLines - 1) * stride < end; at += advance) {
    // All loads come first: a load waits for an earlier store to the same offset in any page.
    __m512i lines[kLines];
#pragma GCC unroll 4
    for (size_t i = 0; i < kLines; ++i) {
      lines[i] = _mm512_loadu_si512(from + at + i * stride);
      remainder.add(i, lines[i]);
      if constexpr (kFilter) filter.add(lines[i]);
      if constexpr (kOther) other_remainder.add(i, _mm512_loadu_si512(other + at + i * stride));
    }
    if constexpr (kCopy) {
#pragma GCC unroll 4
      for (size_t i = 0; i < kLines; ++i) {
        _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at + i * stride), lines[i]);
      }
    }
  }
  if constexpr (kCopy) _mm_sfence();
  pass.crc = remainder.crc();
  if constexpr (kOther) pass.other_crc = other_remainder.crc();
  return filter.has_match();
}

template <bool kCopy>
bool run_steps(Pass& pass, size_t begin, size_t end) {
  const auto alone =
      pass.format.width ? run_steps<kCopy, true, false> : run_steps<kCopy, false, false>;
  const auto paired =
      pass.format.width ? run_steps<kCopy, true, true> : run_steps<kCopy, false, true>;
  return (pass.other ? paired : alone)(pass, begin, end);
}

void run_edge(Pass& pass, size_t begin, size_t end) {
  const std::byte* const from = pass.from + begin;
  pass.crc = pass.to ? hardware_copy(pass.crc, pass.to + begin, from, end - begin)
                     : hardware_sum(pass.crc, from, end - begin);
  if (pass.other) pass.other_crc = hardware_sum(pass.other_crc, pass.other + begin, end - begin);
}

}  // namespace

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("vpclmulqdq");
}

void avx512_run(Pass& pass) {
  const std::byte* const staged = pass.to ? pass.to : pass.from;
  const size_t size = pass.size;
  bool must_count = true;
  if (size < kShort) {
    run_edge(pass, 0, size);
  } else {
    // Streaming stores must fill whole cache lines.
    const size_t begin = -reinterpret_cast<uintptr_t>(staged) % kLine;
    const size_t end = size - (size - begin) % kStep, last_numbers = end / 8 * 8;
    run_edge(pass, 0, begin);
    must_count = pass.to ? run_steps<true>(pass, begin, end) : run_steps<false>(pass, begin, end);
    run_edge(pass, end, size);
    must_count = must_count || count_nonfinite(pass.format, pass.from, kLine) > 0 ||
                 count_nonfinite(pass.format, pass.from + last_numbers, size - last_numbers) > 0;
  }
  if (must_count) pass.nonfinite += count_nonfinite(pass.format, staged, size);
}

uint32_t avx512_sum(uint32_t crc, const std::byte* data, size_t size) {
  return size < kShort ? hardware_sum(crc, data, size) : avx512_copy(crc, nullptr, data, size);
}

uint32_t avx512_copy(uint32_t crc, std::byte* to, const std::byte* from, size_t size) {
  Pass pass{to, from, size, crc};
  avx512_run(pass);
  return pass.crc;
}

}  // namespace tierctl

#endif
