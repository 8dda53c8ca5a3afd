#include "copier.h"

#include "check.h"

using namespace tierctl;

namespace {

// Tensors of awkward sizes in a file of three spans, with gaps before, between and behind them.
struct Sample {
  Sample() {
    uint64_t offset = 4096;
    for (const size_t size : {1ul, 0ul, 63ul, kChunk - 4160, 5 * kChunk + 3, 1000ul, 2 * kChunk}) {
      const Bytes& tensor = tensors.emplace_back(random_bytes(size));
      rows.push_back({address_of(tensor.data()), offset, size, kHost});
      offset += size + (size == 1000 ? 77 : 0);
    }
    file = blank = random_bytes(offset + 10);
    for (const Segment& row : rows) std::copy_n(row.host(), row.size, &file[row.offset]);
  }

  std::vector<Bytes> tensors;
  std::vector<Segment> rows;
  Bytes blank, file;
};

}  // namespace

TEST(gather_fills_the_window_and_checksums_its_gaps_too) {
  const Sample sample;
  const Segments segments(sample.rows);
  for (const unsigned threads : {0, 1, 16}) {
    Bytes file = sample.blank;
    Job job({Direction::kGather, &segments, {file.data(), 0, file.size()}, true, threads});
    CHECK(job.wait(threads == 0 ? 0 : kCancelTimeout));
    CHECK(same(file.data(), sample.file.data(), file.size()));
    CHECK(job.checksums() == checksums_of(file.data(), file.size()));
    CHECK(job.bytes_done() == file.size() && job.bytes_ready() == file.size());
  }
}

TEST(gather_writes_only_within_its_window) {
  const Sample sample;
  const Segments segments(sample.rows);
  for (const bool checksum : {false, true}) {
    Bytes file = sample.blank, expected = sample.blank;
    const Window window{&file[2 * kChunk], 2 * kChunk, kChunk + 5};
    std::copy_n(&sample.file[window.offset], window.size, &expected[window.offset]);
    CHECK(Job({Direction::kGather, &segments, window, checksum, 2}).wait(kCancelTimeout));
    CHECK(same(file.data(), expected.data(), file.size()));
  }
}

TEST(scatter_undoes_a_gather_window_by_window) {
  Sample sample;
  const std::vector<Bytes> expected = sample.tensors;
  for (Bytes& tensor : sample.tensors) std::fill(tensor.begin(), tensor.end(), std::byte{0});
  const Segments segments(sample.rows);
  for (uint64_t at = 0; at < sample.file.size(); at += 5 * kChunk) {
    const Window window{&sample.file[at], at, std::min(5 * kChunk, sample.file.size() - at)};
    CHECK(Job({Direction::kScatter, &segments, window, false, 2}).wait(kCancelTimeout));
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    CHECK(same(sample.tensors[i].data(), expected[i].data(), expected[i].size()));
  }
}

TEST(a_checked_scatter_leaves_out_exactly_the_bad_chunks) {
  for (const unsigned threads : {0, 1, 16}) {
    Sample sample;
    const Segments segments(sample.rows);
    Bytes& file = sample.file;
    const auto expected = checksums_of(file.data(), file.size());
    for (const uint64_t at : {uint64_t{0}, 4 * kChunk - 1, file.size() - 1})
      file[at] ^= std::byte{1};
    for (Bytes& tensor : sample.tensors) std::fill(tensor.begin(), tensor.end(), std::byte{0});

    const Window window{file.data(), 0, file.size()};
    Job job({Direction::kScatter, &segments, window, false, threads, nullptr, expected});

    CHECK(job.wait(kCancelTimeout));
    CHECK(job.checksums() == checksums_of(file.data(), file.size()));
    for (const uint64_t chunk : {0, 3, 8}) {
      std::fill(&file[chunk * kChunk], file.data() + std::min(file.size(), (chunk + 1) * kChunk),
                std::byte{0});
    }
    for (const Segment& row : sample.rows) CHECK(same(row.host(), &file[row.offset], row.size));
  }
}

TEST(a_repeated_range_is_scattered_twice_and_checksummed_once) {
  Bytes file = random_bytes(100), one(100), other(100);
  const Segments segments(
      {{address_of(one.data()), 0, 100, kHost}, {address_of(other.data()), 0, 100, kHost}});
  const Window window{file.data(), 0, file.size()};
  CHECK(Job({Direction::kScatter, &segments, window, false, 0}).wait(0));
  CHECK(one == file && other == file);
  CHECK(Job({Direction::kGather, &segments, window, true, 0}).checksums() ==
        checksums_of(one.data(), 100));
}

TEST(an_empty_window_is_done_at_once) {
  const Segments none({});
  Job job({Direction::kGather, &none, {nullptr, 0, 0}, true, 4});
  CHECK(job.wait(0) && job.checksums().empty());
}

TEST(a_destroyed_job_touches_no_memory) {
  const Sample sample;
  const Segments segments(sample.rows);
  for (int round = 0; round < 3; ++round) {
    Bytes file(sample.file.size());
    const Job job({Direction::kGather, &segments, {file.data(), 0, file.size()}, true, 3});
  }
}

TEST(bad_tables_and_windows_are_refused) {
  using Refusal = std::invalid_argument;
  CHECK(throws<Refusal>("overlap", [] { Segments({{8, 0, 10, kHost}, {8, 9, 10, kHost}}); }));
  CHECK(throws<Refusal>("overlap", [] { Segments({{8, 20, 1, kHost}, {8, 0, 1, kHost}}); }));
  CHECK(throws<Refusal>("negative", [] { Segments({{8, 20, ~uint64_t{0}, kHost}}); }));
  CHECK(throws<Refusal>("absent", [] { Segments({{8, 0, 1, 1}}); }));
  const Segments none({});
  CHECK(throws<Refusal>("chunk",
                        [&] { Job({Direction::kGather, &none, {nullptr, 1, 0}, true, 0}); }));
}
