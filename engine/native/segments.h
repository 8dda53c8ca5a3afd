// Where the bytes of a file lie in memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

namespace tierctl {

class Device;

constexpr uint64_t kHost = 0;

// `size` bytes at `address` that belong at `offset` in the file.
struct Segment {
  uint64_t address, offset, size;
  uint64_t device;  // Counted from 1, or kHost.

  uint64_t end() const { return offset + size; }
  std::byte* host() const { return reinterpret_cast<std::byte*>(address); }
};

// Segments in file order. They may leave gaps, and one may repeat the range of the one before it.
class Segments {
 public:
  using Devices = std::vector<std::shared_ptr<Device>>;

  explicit Segments(std::vector<Segment> rows, Devices devices = {})
      : rows_(std::move(rows)), devices_(std::move(devices)) {
    Segment before{};
    for (const Segment& row : rows_) {
      const bool repeats = row.offset == before.offset && row.size == before.size;
      if (row.end() < row.offset) throw std::invalid_argument("a segment has a negative size");
      if (row.offset < before.end() && !repeats) throw std::invalid_argument("segments overlap");
      if (row.device > devices_.size()) throw std::invalid_argument("a segment's device is absent");
      (row.device == kHost ? host_bytes_ : device_bytes_) += row.size;
      before = row;
    }
  }

  const Devices& devices() const { return devices_; }
  uint64_t host_bytes() const { return host_bytes_; }
  uint64_t device_bytes() const { return device_bytes_; }

  // Calls `visit` with the piece of each segment on `device` that falls into [begin, end).
  template <typename Visit>
  void within(uint64_t begin, uint64_t end, uint64_t device, Visit visit) const {
    auto row = std::partition_point(rows_.begin(), rows_.end(),
                                    [&](const Segment& s) { return s.end() <= begin; });
    for (; row != rows_.end() && row->offset < end; ++row) {
      const uint64_t first = std::max(begin, row->offset), last = std::min(end, row->end());
      if (row->device != device || first == last) continue;
      visit(Segment{row->address + (first - row->offset), first, last - first, device});
    }
  }

 private:
  std::vector<Segment> rows_;
  Devices devices_;
  uint64_t host_bytes_ = 0, device_bytes_ = 0;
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
