// engine_tests [PART OF A NAME [DRIVER FUNCTION FOR THE FAKE DRIVER TO IGNORE]]
#include <cstdio>
#include <cstdlib>

#include "check.h"
#include "crc32c.h"
#include "fake_cuda/fake_cuda.h"

namespace {

struct Test {
  const char* name;
  void (*body)();
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

// Ends the process at once: the state of the fake driver may not allow an orderly way out.
[[noreturn]] void fail(const std::string& why) {
  std::printf("FAILED: %s\n%s", why.c_str(), fake_cuda_violations());
  std::fflush(stdout);
  std::_Exit(1);
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  tests().push_back({name, body});
  return true;
}

void check(bool holds, const char* condition, const char* file, int line) {
  if (!holds) fail(std::string(file) + ":" + std::to_string(line) + ": " + condition);
}

Bytes random_bytes(size_t size) {
  static uint64_t state = 1;
  Bytes bytes(size);
  std::byte* const data = bytes.data();
  for (size_t at = 0; at < size; at += sizeof state) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    const uint64_t word = state ^ (state >> 32);
    std::memcpy(data + at, &word, std::min(sizeof word, size - at));
  }
  return bytes;
}

std::vector<uint32_t> checksums_of(const std::byte* data, size_t size) {
  std::vector<uint32_t> sums;
  for (size_t at = 0; at < size; at += kChunk) {
    sums.push_back(tierctl::kernels().front().sum(0, data + at, std::min(kChunk, size - at)));
  }
  return sums;
}

int main(int argc, char** argv) {
  int passed = 0;
  for (const Test& test : tests()) {
    if (argc > 1 && !std::strstr(test.name, argv[1])) continue;
    std::printf("%s\n", test.name);
    std::fflush(stdout);
    fake_cuda_reset();
    if (argc > 2) fake_cuda_ignore(argv[2]);
    try {
      test.body();
    } catch (const std::exception& error) {
      fail(error.what());
    }
    CHECK(*fake_cuda_violations() == '\0');
    CHECK(fake_cuda_count("live handles") == 0 && fake_cuda_count("live registrations") == 0);
    ++passed;
  }
  CHECK(passed > 0);
  std::printf("%d passed with the %s kernel\n", passed, tierctl::kernels().front().name);
}
