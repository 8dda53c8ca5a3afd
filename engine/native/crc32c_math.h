// Polynomial arithmetic for CRC32C. Bit 31 is the coefficient of x^0, as in the checksum itself.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tierctl {

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  constexpr uint32_t kPolynomial = 0x82F63B78;
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    product ^= b & -(a >> 31);
    b = (b >> 1) ^ (kPolynomial & -(b & 1));
  }
  return product;
}

// x^1, x^2, x^4 and so on, far enough for any number of bytes.
inline constexpr std::array<uint32_t, 67> kSquares = [] {
  std::array<uint32_t, 67> squares{1u << 30};
  for (size_t i = 1; i < squares.size(); ++i) squares[i] = multiply(squares[i - 1], squares[i - 1]);
  return squares;
}();

// Advances a checksum over `count` runs of 2^`log_of_bits` zero bits.
constexpr uint32_t past_zeros(uint32_t crc, uint64_t count, size_t log_of_bits) {
  for (size_t i = log_of_bits; count != 0; count >>= 1, ++i) {
    if (count & 1) crc = multiply(kSquares[i], crc);
  }
  return crc;
}

constexpr uint32_t power_of_x(uint64_t exponent) { return past_zeros(1u << 31, exponent, 0); }
constexpr uint32_t past_zero_bytes(uint32_t crc, uint64_t bytes) {
  return past_zeros(crc, bytes, 3);
}

// Advances a checksum over a fixed number of zero bytes, with four table look-ups.
class Shift {
 public:
  constexpr explicit Shift(uint64_t bytes) {
    const uint32_t factor = power_of_x(8 * bytes);
    for (uint32_t i = 0; i < 1024; ++i) table_[i] = multiply((i & 255) << (i >> 8 << 3), factor);
  }
  constexpr uint32_t operator()(uint32_t crc) const {
    return table_[crc & 255] ^ table_[256 + (crc >> 8 & 255)] ^ table_[512 + (crc >> 16 & 255)] ^
           table_[768 + (crc >> 24)];
  }

 private:
  std::array<uint32_t, 1024> table_{};
};

}  // namespace tierctl
