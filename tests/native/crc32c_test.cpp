#include "crc32c.h"

#include "check.h"

using namespace tierctl;

namespace {

// The definition, a bit at a time.
uint32_t by_definition(uint32_t crc, const std::byte* data, size_t size) {
  crc = ~crc;
  for (size_t i = 0; i < size; ++i) {
    crc ^= std::to_integer<uint32_t>(data[i]);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78 : 0);
  }
  return ~crc;
}

// Sums and copies `size` bytes that end where their buffer does, so that a sanitizer sees overruns.
void check_kernels(size_t size, size_t from_skew, size_t to_skew, uint32_t seed) {
  constexpr size_t kGuard = 128;
  const Bytes source = random_bytes(from_skew + size), guard(kGuard, std::byte{0xAA});
  const std::byte* const from = source.data() + from_skew;
  const uint32_t expected = (size < 512 ? by_definition : kernels().back().sum)(seed, from, size);
  for (const Kernel& kernel : kernels()) {
    Bytes target(size + 4 * kGuard, std::byte{0xAA});
    std::byte* const to = target.data() + kGuard + -address_of(target.data()) % 64 + to_skew;
    CHECK(kernel.sum(seed, from, size) == expected);
    CHECK(kernel.copy(seed, to, from, size) == expected);
    CHECK(same(to, from, size));
    CHECK(same(to - kGuard, guard.data(), kGuard) && same(to + size, guard.data(), kGuard));
  }
}

}  // namespace

TEST(crc32c_gives_the_published_values) {
  Bytes ascending(32);
  for (size_t i = 0; i < 32; ++i) ascending[i] = std::byte(i);
  const Bytes zeros(32), ones(32, std::byte{0xFF}),
      descending(ascending.rbegin(), ascending.rend());
  for (const Kernel& kernel : kernels()) {
    CHECK(kernel.sum(0, nullptr, 0) == 0);
    CHECK(kernel.sum(0, reinterpret_cast<const std::byte*>("123456789"), 9) == 0xE3069283);
    CHECK(kernel.sum(0, zeros.data(), 32) == 0x8A9136AA);
    CHECK(kernel.sum(0, ones.data(), 32) == 0x62A8AB43);
    CHECK(kernel.sum(0, ascending.data(), 32) == 0x46DD794E);
    CHECK(kernel.sum(0, descending.data(), 32) == 0x113FDB5C);
  }
}

TEST(crc32c_kernels_match_at_every_short_length) {
  for (size_t size = 0; size < 3000; ++size) check_kernels(size, size % 13, size % 61, size * 77);
}

TEST(crc32c_kernels_match_at_every_alignment) {
  for (size_t from = 0; from < 16; ++from) {
    for (size_t to = 0; to < 64; ++to) check_kernels(1500, from, to, 0);
  }
}

TEST(crc32c_kernels_match_around_the_length_of_each_round_of_lanes) {
  for (const size_t round : {3 * 448, 3 * 9536, 3 * 87360, 3 * (448 + 9536 + 87360), 1 << 20}) {
    for (const size_t size : {round - 1, round, round + 1, round + 63, 2 * round + 64}) {
      check_kernels(size, 0, 0, 0);
      check_kernels(size, 5, 1, 0xFFFFFFFF);
    }
  }
}

TEST(crc32c_kernels_match_around_the_length_from_which_a_range_is_read_in_parts) {
  for (size_t size = 65536 - 70; size < 65536 + 700; size += 23) {
    check_kernels(size, size % 13, size % 61, size * 77);
  }
}

TEST(crc32c_combines_at_any_split) {
  const Bytes data = random_bytes(70000);
  const auto sum = kernels().front().sum;
  const uint32_t whole = by_definition(0, data.data(), data.size());
  for (const size_t split : {0, 1, 7, 4096, 65536, 69999, 70000}) {
    const size_t rest = data.size() - split;
    CHECK(crc32c_combine(sum(0, data.data(), split), sum(0, data.data() + split, rest), rest) ==
          whole);
  }
}

TEST(crc32c_combines_across_lengths_beyond_32_bits) {
  constexpr uint64_t kHalf = uint64_t{3} << 30;
  const uint32_t in_two_steps = crc32c_combine(crc32c_combine(0x1234, 0, kHalf), 0, kHalf);
  CHECK(crc32c_combine(0x1234, 0, 2 * kHalf) == in_two_steps);
}
