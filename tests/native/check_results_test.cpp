#include "check.h"
#include "crc32c.h"

using namespace tierctl;

namespace {

constexpr FloatFormat kFormats[] = {{8, 0x7FF0, 0x7FF0},
                                    {4, 0x7F80, 0x7F80},
                                    {2, 0x7C00, 0x7C00},
                                    {1, 0x7F, 0x7F},
                                    {1, 0xFF, 0x80}};

uint64_t count_one_by_one(FloatFormat format, const std::byte* data, size_t size) {
  uint64_t count = 0;
  for (size_t end = format.width; format.width > 0 && end <= size; end += format.width) {
    unsigned top = std::to_integer<unsigned>(data[end - 1]);
    if (format.width > 1) top = top << 8 | std::to_integer<unsigned>(data[end - 2]);
    count += (top & format.mask) == format.pattern;
  }
  return count;
}

void make_nonfinite(FloatFormat format, std::byte* number) {
  const size_t top = std::min<size_t>(format.width, 2);
  std::memcpy(number + format.width - top, &format.pattern, top);
}

uint32_t crc_of(const Bytes& bytes) { return kernels().back().sum(0, bytes.data(), bytes.size()); }

}  // namespace

TEST(every_kernel_finds_a_single_nan_wherever_it_lies) {
  for (const Kernel& kernel : kernels()) {
    for (const FloatFormat format : kFormats) {
      for (size_t at = 0; at < 70000; at += format.width * (at < 2400 ? 7 : 997)) {
        const size_t size = at < 2400 ? 2400 : 70000;
        Bytes from(size), to(size + 64);
        make_nonfinite(format, &from[at]);
        Pass copy{&to[at % 61], from.data(), size, 0, format};
        kernel.run(copy);
        Pass in_place{nullptr, &to[at % 61], size, 0, format};
        kernel.run(in_place);
        CHECK(copy.nonfinite == 1 && in_place.nonfinite == 1);
      }
    }
  }
}

TEST(every_kernel_counts_copies_and_sums_two_ranges_in_one_pass) {
  for (const size_t size : {0, 56, 2040, 2048, 9000, 300000}) {
    const Bytes from = random_bytes(size), other = random_bytes(size);
    const uint32_t crc = crc_of(from), other_crc = crc_of(other);
    for (const Kernel& kernel : kernels()) {
      for (const FloatFormat format : {FloatFormat{}, kFormats[1], kFormats[3]}) {
        Bytes to(size);
        Pass pass{to.data(), from.data(), size, 0, format, 0, other.data()};
        kernel.run(pass);
        CHECK(same(to.data(), from.data(), size) && pass.crc == crc && pass.other_crc == other_crc);
        CHECK(pass.nonfinite == count_one_by_one(format, from.data(), size));
      }
    }
  }
}

TEST(the_count_does_not_overflow_where_every_number_is_a_nan) {
  for (const FloatFormat format : kFormats) {
    Bytes bytes(70008);
    for (size_t at = 0; at < bytes.size(); at += format.width) make_nonfinite(format, &bytes[at]);
    CHECK(count_nonfinite(format, bytes.data(), bytes.size()) == bytes.size() / format.width);
  }
}

TEST(a_gather_counts_and_digests_each_segment_with_any_number_of_threads) {
  const Bytes large = random_bytes(4 * kChunk + 40), small = random_bytes(24),
              placed = random_bytes(70000), longer = random_bytes(5 * kChunk + 1);
  const uint64_t at_placed = 8 + large.size() + small.size();
  const Segments segments({{address_of(large.data()), 8, large.size(), kHost},
                           {address_of(small.data()), 8 + large.size(), small.size(), kHost},
                           {0, at_placed, placed.size(), kStaged}},
                          {}, {{kFormats[1], 1}, {}, {kFormats[2], 1}});
  const Segments unstaged({{address_of(small.data()), 0, small.size(), kHost},
                           {address_of(longer.data()), small.size(), longer.size(), kHost}});
  const std::vector<uint64_t> counts{count_one_by_one(kFormats[1], large.data(), large.size()), 0,
                                     count_one_by_one(kFormats[2], placed.data(), placed.size())};
  const std::vector<uint64_t> digests{crc_of(large), 0, crc_of(placed)},
      unstaged_digests{crc_of(small), crc_of(longer)};
  for (const unsigned threads : {0, 3}) {
    Bytes file(at_placed + placed.size());
    std::memcpy(&file[at_placed], placed.data(), placed.size());
    Job job(
        {Direction::kGather, &segments, {file.data(), 0, file.size()}, true, threads, &unstaged});
    CHECK(job.wait(kCancelTimeout));
    CHECK(job.checksums() == checksums_of(file.data(), file.size()));
    CHECK(job.results().nonfinite() == counts && job.results().digests() == digests);
    CHECK(job.unstaged_results().digests() == unstaged_digests);
  }
}

TEST(bad_checks_are_refused) {
  using Refusal = std::invalid_argument;
  const Checks floats{kFormats[1]}, odd{{3, 1, 1}};
  CHECK(throws<Refusal>("aligned", [&] { Segments({{8, 2, 8, kHost}}, {}, {floats}); }));
  CHECK(throws<Refusal>("aligned", [&] { Segments({{8, 0, 6, kHost}}, {}, {floats}); }));
  CHECK(throws<Refusal>("aligned", [&] { Segments({{8, 0, 6, kHost}}, {}, {odd}); }));
  CHECK(throws<Refusal>("each", [&] { Segments({{8, 0, 8, kHost}}, {}, {floats, floats}); }));
}
