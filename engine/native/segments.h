// Maps ranges of a file to the memory of tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "nonfinite.h"

namespace tierctl {

class Device;

constexpr uint64_t kHost = 0;
// A device number meaning that the caller fills these bytes in, and a job only checks them.
constexpr uint64_t kStaged = ~uint64_t{0};

// `size` bytes at `address` that belong at `offset` in the file.
struct Segment {
  uint64_t address, offset, size;
  uint64_t device;  // Counted from 1, or kHost or kStaged.

  uint64_t end() const { return offset + size; }
  std::byte* host() const { return reinterpret_cast<std::byte*>(address); }
};

// The checks that a gather with checksums makes on the staged bytes of one segment.
struct Checks {
  FloatFormat format;   // The format in which to count NaNs and infinities.
  uint16_t digest = 0;  // If not 0, the segment gets a CRC32C of its own.
};

// Segments in file order. They may leave gaps, and one may repeat the range of the one before it.
class Segments {
 public:
  using Devices = std::vector<std::shared_ptr<Device>>;

  // `checks` is empty, or has an item for each row.
  explicit Segments(std::vector<Segment> rows, Devices devices = {},
                    std::vector<Checks> checks = {})
      : rows_(std::move(rows)), devices_(std::move(devices)), checks_(std::move(checks)) {
    Segment before{};
    for (const Segment& row : rows_) {
      const bool repeats = row.offset == before.offset && row.size == before.size;
      if (row.end() < row.offset) throw std::invalid_argument("a segment has a negative size");
      if (row.offset < before.end() && !repeats) throw std::invalid_argument("segments overlap");
      before = row;
      if (row.device == kStaged) continue;
      if (row.device > devices_.size()) throw std::invalid_argument("a segment's device is absent");
      (row.device == kHost ? host_bytes_ : device_bytes_) += row.size;
    }
    if (!checks_.empty() && checks_.size() != rows_.size()) {
      throw std::invalid_argument("the checks are not one for each segment");
    }
    for (size_t i = 0; i < checks_.size(); ++i) require_whole_numbers(rows_[i], checks_[i].format);
  }

  const std::vector<Segment>& rows() const { return rows_; }
  bool has_checks() const { return !checks_.empty(); }
  Checks checks(size_t row) const { return has_checks() ? checks_[row] : Checks{}; }
  uint64_t end() const { return rows_.empty() ? 0 : rows_.back().end(); }
  const Devices& devices() const { return devices_; }
  uint64_t host_bytes() const { return host_bytes_; }
  uint64_t device_bytes() const { return device_bytes_; }

  // Calls `visit` with the piece of each segment that falls into [begin, end), and its row.
  template <typename Visit>
  void within(uint64_t begin, uint64_t end, Visit visit) const {
    auto row = std::partition_point(rows_.begin(), rows_.end(),
                                    [&](const Segment& s) { return s.end() <= begin; });
    for (; row != rows_.end() && row->offset < end; ++row) {
      if (rows_.end() - row > kPrefetched) __builtin_prefetch(row[kPrefetched].host());
      const uint64_t first = std::max(begin, row->offset), last = std::min(end, row->end());
      if (first == last) continue;
      visit(Segment{row->address + (first - row->offset), first, last - first, row->device},
            static_cast<size_t>(row - rows_.begin()));
    }
  }

  // Calls `visit` with only the pieces that are on `device`.
  template <typename Visit>
  void within(uint64_t begin, uint64_t end, uint64_t device, Visit visit) const {
    within(begin, end, [&](const Segment& piece, size_t) {
      if (piece.device == device) visit(piece);
    });
  }

 private:
  // Small segments are far apart, so each costs a cache miss. This many are prefetched.
  static constexpr int kPrefetched = 8;

  // Ensures that the end of a chunk never splits a floating-point number.
  static void require_whole_numbers(const Segment& row, FloatFormat format) {
    if (format.width == 0) return;
    if (8 % format.width != 0 || row.offset % format.width != 0 || row.size % format.width != 0) {
      throw std::invalid_argument("a counted segment is not aligned to its numbers");
    }
  }

  std::vector<Segment> rows_;
  Devices devices_;
  std::vector<Checks> checks_;
  uint64_t host_bytes_ = 0, device_bytes_ = 0;
};

// A host buffer for the bytes [offset, offset + size) of the file.
struct Window {
  std::byte* data;
  uint64_t offset, size;

  uint64_t end() const { return offset + size; }
  std::byte* at(uint64_t file_offset) const { return data + (file_offset - offset); }
};

enum class Direction { kGather, kScatter };  // Into the window, or out of it.

}  // namespace tierctl
