#include "check_results.h"

namespace tierctl {
namespace {

// Below this size, reading two ranges in one pass gains nothing.
constexpr uint64_t kWorthPairing = 16 << 10;

}  // namespace

void CheckResults::add_crc(size_t row, const Segment& piece, uint32_t crc) {
  digests_[row] ^= crc32c_combine(crc, 0, segments_->rows()[row].end() - piece.end());
}

UnstagedReader::UnstagedReader(CheckResults& results, uint64_t begin, uint64_t end)
    : results_(results) {
  if (begin == end) return;
  results.segments()->within(begin, end, [&](const Segment& piece, size_t row) {
    if (piece.device != kHost)
      throw std::invalid_argument("an unstaged segment is not on the host");
    pieces_.push_back({piece, row});
  });
}

void UnstagedReader::read_during(Pass& pass) {
  const Kernel& kernel = kernels().front();
  uint64_t left = pass.size;
  while (left >= kWorthPairing && current_ < pieces_.size()) {
    if (left_of_piece() < kWorthPairing) {
      finish_piece();
      continue;
    }
    pass.size = std::min(left, left_of_piece()) / 64 * 64;  // Never splits an element.
    pass.other = position();
    pass.other_crc = crc_;
    kernel.run(pass);
    crc_ = pass.other_crc;
    done_ += pass.size;
    left -= pass.size;
    pass.from += pass.size;
    if (pass.to) pass.to += pass.size;
  }
  pass.size = left;
  pass.other = nullptr;
  kernel.run(pass);
}

void UnstagedReader::read_rest() {
  while (current_ < pieces_.size()) finish_piece();
}

void UnstagedReader::finish_piece() {
  const Piece& piece = pieces_[current_];
  results_.add_crc(piece.row, piece.segment,
                   kernels().front().sum(crc_, position(), left_of_piece()));
  ++current_;
  done_ = crc_ = 0;
}

}  // namespace tierctl
