// The NaN counts and digests (a CRC32C for one segment) that a job computes.
#pragma once

#include <atomic>
#include <vector>

#include "crc32c.h"
#include "segments.h"

namespace tierctl {

// Adds up results for pieces of segments, which may come from any thread and in any order.
class CheckResults {
 public:
  // If `segments` is null, the results have no rows.
  explicit CheckResults(const Segments* segments)
      : segments_(segments),
        nonfinite_(segments ? segments->rows().size() : 0),
        digests_(nonfinite_.size()) {}

  void add_nonfinite(size_t row, uint64_t count) { nonfinite_[row] += count; }
  // `crc` is the checksum of the piece alone.
  void add_crc(size_t row, const Segment& piece, uint32_t crc);

  const Segments* segments() const { return segments_; }
  uint32_t digest(size_t row) const { return static_cast<uint32_t>(digests_[row]); }
  std::vector<uint64_t> nonfinite() const { return {nonfinite_.begin(), nonfinite_.end()}; }
  // A row's CRC32C is the XOR of its digests from all the jobs that had a piece of it.
  std::vector<uint64_t> digests() const { return {digests_.begin(), digests_.end()}; }

 private:
  const Segments* const segments_;
  std::vector<std::atomic<uint64_t>> nonfinite_, digests_;
};

// Computes digests for a range of segments that are not copied, if possible in a pass that copies.
class UnstagedReader {
 public:
  UnstagedReader(CheckResults& results, uint64_t begin, uint64_t end);

  // Runs the pass, and reads up to as many unstaged bytes along with it.
  void read_during(Pass& pass);
  void read_rest();

 private:
  struct Piece {
    Segment segment;
    size_t row;
  };

  uint64_t left_of_piece() const { return pieces_[current_].segment.size - done_; }
  const std::byte* position() const { return pieces_[current_].segment.host() + done_; }
  void finish_piece();

  CheckResults& results_;
  std::vector<Piece> pieces_;
  size_t current_ = 0;
  uint64_t done_ = 0;  // Bytes of the current piece, whose checksum is `crc_`.
  uint32_t crc_ = 0;
};

}  // namespace tierctl
