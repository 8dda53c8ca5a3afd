// Tensors on the fake driver's GPUs and on the host, together with the file that they make up.
#pragma once

#include <list>

#include "check.h"
#include "cuda_device.h"
#include "fake_cuda/fake_cuda.h"

inline std::shared_ptr<tierctl::Device> open_gpu(int ordinal = 0) {
  return std::make_shared<tierctl::Device>("libcuda.so.1", ordinal);
}

class GpuSample {
 public:
  ~GpuSample() {
    for (const Memory& memory : memories_) {
      if (memory.device != tierctl::kHost) fake_cuda_free(memory.address);
    }
  }

  // Random bytes. A GPU's allocations touch each other, and the host faults on their addresses.
  uint64_t allocate(uint64_t device, size_t size) {
    Memory& memory = memories_.emplace_back(Memory{device, next_address_, random_bytes(size)});
    if (device == tierctl::kHost) return memory.address = address_of(memory.bytes.data());
    fake_cuda_allocate(device - 1, memory.address, memory.bytes.data(), size);
    next_address_ += size;
    return memory.address;
  }

  // Puts a tensor that lies within an allocation at the end of the file.
  void append(uint64_t address, size_t length) {
    rows.push_back({address, size, length, memory_at(address).device});
    size += length;
  }

  uint64_t add(uint64_t device, size_t length) {
    append(allocate(device, length), length);
    return rows.back().address;
  }

  std::byte* bytes_at(uint64_t address) {
    Memory& memory = memory_at(address);
    return &memory.bytes[address - memory.address];
  }

  bool matches(const std::byte* file) {
    return std::all_of(rows.begin(), rows.end(), [&](const tierctl::Segment& row) {
      return same(file + row.offset, bytes_at(row.address), row.size);
    });
  }

  std::vector<tierctl::Segment> rows;
  uint64_t size = 0;

 private:
  struct Memory {
    uint64_t device, address;
    Bytes bytes;
  };

  Memory& memory_at(uint64_t address) {
    return *std::find_if(memories_.begin(), memories_.end(), [&](const Memory& memory) {
      return address - memory.address < memory.bytes.size();
    });
  }

  std::list<Memory> memories_;
  uint64_t next_address_ = uint64_t{1} << 54;
};
