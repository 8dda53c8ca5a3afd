// Polynomial arithmetic for CRC32C. Bit 31 is the coefficient of x^0, as in the checksum itself.
#pragma once

#include <array>
#include <cstdint>

namespace tierctl {

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  constexpr uint32_t kPolynomial = 0x82F63B78;
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    if (a >> 31) product ^= b;
    b = (b >> 1) ^ (b & 1 ? kPolynomial : 0);
  }
  return product;
}

// The factor that moves a checksum past `bytes` zero bytes: x^(8 * bytes).
constexpr uint32_t factor_for(uint64_t bytes) {
  uint32_t factor = 1u << 31;
  for (uint32_t square = 1u << 23; bytes != 0; bytes >>= 1, square = multiply(square, square)) {
    if (bytes & 1) factor = multiply(factor, square);
  }
  return factor;
}

// Moves a checksum past a fixed number of zero bytes with four look-ups.
class Shift {
 public:
  constexpr explicit Shift(uint64_t bytes) {
    const uint32_t factor = factor_for(bytes);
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
