// A minimal test framework, and the data that the C++ tests share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "copier.h"

// Defines a test; main.cpp runs those whose names contain its argument.
#define TEST(name)                                           \
  static void name();                                        \
  static const bool name##_is_known = add_test(#name, name); \
  static void name()

#define CHECK(condition) check(bool(condition), #condition, __FILE__, __LINE__)

bool add_test(const char* name, void (*body)());
void check(bool holds, const char* condition, const char* file, int line);

// Whether `body` throws an `Error` whose message contains `words`.
template <typename Error, typename Body>
bool throws(const char* words, Body body) {
  try {
    body();
  } catch (const Error& error) {
    return std::strstr(error.what(), words) != nullptr;
  }
  return false;
}

using Bytes = std::vector<std::byte>;
using tierctl::kChunk;

constexpr double kCancelTimeout = 60;

// Returns other bytes at each call.
Bytes random_bytes(size_t size);
// Returns the checksum of each chunk, computed without a job.
std::vector<uint32_t> checksums_of(const std::byte* data, size_t size);

inline uint64_t address_of(const std::byte* data) { return reinterpret_cast<uint64_t>(data); }
inline bool same(const std::byte* a, const std::byte* b, size_t size) {
  return size == 0 || std::memcmp(a, b, size) == 0;
}
