// Where the bytes of a file lie in memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace tierctl {

// `size` bytes at `address` that belong at `offset` in the file.
struct Segment {
  uint64_t address, offset, size, on_device;

  uint64_t end() const { return offset + size; }
  std::byte* host() const { return reinterpret_cast<std::byte*>(address); }
};

// Segments in file order. They may leave gaps, and one may repeat the range of the one before it.
class Segments {
 public:
  explicit Segments(std::vector<Segment> rows) : rows_(std::move(rows)) {
    for (size_t i = 1; i < rows_.size(); ++i) {
      const Segment &before = rows_[i - 1], &row = rows_[i];
      const bool repeats = row.offset == before.offset && row.size == before.size;
      if (row.offset < before.end() && !repeats) throw std::invalid_argument("segments overlap");
    }
    any_on_device_ = std::any_of(rows_.begin(), rows_.end(), [](auto& s) { return s.on_device; });
  }

  bool any_on_device() const { return any_on_device_; }

  // Calls `visit` with the piece of each segment that falls into [begin, end) of the file.
  template <typename Visit>
  void within(uint64_t begin, uint64_t end, Visit visit) const {
    auto row = std::partition_point(rows_.begin(), rows_.end(),
                                    [&](const Segment& s) { return s.end() <= begin; });
    for (; row != rows_.end() && row->offset < end; ++row) {
      const uint64_t first = std::max(begin, row->offset), last = std::min(end, row->end());
      if (first == last) continue;
      visit(Segment{row->address + (first - row->offset), first, last - first, row->on_device});
    }
  }

 private:
  std::vector<Segment> rows_;
  bool any_on_device_;
};

// Host memory that stands for [offset, offset + size) of the file.
struct Window {
  std::byte* data;
  uint64_t offset, size;

  uint64_t end() const { return offset + size; }
  std::byte* at(uint64_t file_offset) const { return data + (file_offset - offset); }
};

enum class Direction { kGather, kScatter };  // Into the window, or out of it.

}  // namespace tierctl
