#include "cuda_device.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace tierctl {
namespace {

constexpr unsigned kPortable = 1, kNonBlocking = 1, kBlockingSync = 1, kDisableTiming = 2;
constexpr int kRelaxedCapture = 2;

// A call to the driver costs about as long as this many bytes take on the bus. So smaller pieces
// are worth joining, and a gap up to this size is worth copying to save a call.
constexpr size_t kSmall = size_t{64} << 10;
constexpr size_t kBounce = size_t{4} << 20;

}  // namespace

// Relaxed, because a graph that torch captures on another thread would otherwise bar our calls.
Device::Scope::Scope(const Device& device)
    : driver_(device.driver_), capture_mode_(kRelaxedCapture) {
  driver_.check(driver_.context_get(&previous_), "cuCtxGetCurrent");
  driver_.check(driver_.context_set(device.context_), "cuCtxSetCurrent");
  driver_.exchange_capture_mode(&capture_mode_);
}

Device::Scope::~Scope() {
  driver_.exchange_capture_mode(&capture_mode_);
  driver_.context_set(previous_);
}

Device::Event::Event(const Device& device) : driver_(device.driver_) {
  driver_.check(driver_.event_create(&handle_, kBlockingSync | kDisableTiming), "cuEventCreate");
}

Device::Event::~Event() { driver_.event_destroy(handle_); }

void Device::Event::wait() const {
  driver_.check(driver_.event_synchronize(handle_), "cuEventSynchronize");
}

Device::Device(const std::string& library, int ordinal)
    : owner_(getpid()), driver_(library), bounce_(kBounce) {
  driver_.check(driver_.device_get(&device_, ordinal), "cuDeviceGet");
  driver_.check(driver_.context_retain(&context_, device_), "cuDevicePrimaryCtxRetain");
  try {
    const Scope scope(*this);
    driver_.check(driver_.stream_create(&stream_, kNonBlocking), "cuStreamCreate");
    pin(bounce_.data(), kBounce);
  } catch (...) {
    release();
    throw;
  }
}

Device::~Device() {
  if (getpid() != owner_) return;  // A forked child cannot use CUDA.
  unpin(bounce_.data());
  release();
}

void Device::release() noexcept {
  try {
    const Scope scope(*this);
    if (stream_) driver_.stream_destroy(stream_);
  } catch (const CudaError&) {  // The driver is shutting down, and frees the stream itself.
  }
  driver_.context_release(device_);
}

void Device::pin(void* data, size_t size) {
  const Scope scope(*this);
  driver_.check(driver_.host_register(data, size, kPortable), "cuMemHostRegister");
}

void Device::unpin(void* data) noexcept {
  try {
    const Scope scope(*this);
    driver_.host_unregister(data);
  } catch (const CudaError&) {  // Without a context there is no registration left to undo.
  }
}

void Device::record(Event& event, CudaDriver::Handle stream) {
  driver_.check(driver_.event_record(event.handle_, stream), "cuEventRecord");
}

void Device::follow(uintptr_t producer) {
  const Scope scope(*this);
  Event produced(*this);
  record(produced, reinterpret_cast<CudaDriver::Handle>(producer));
  driver_.check(driver_.stream_wait_event(stream_, produced.handle_, 0), "cuStreamWaitEvent");
}

void Device::drain() noexcept { driver_.stream_synchronize(stream_); }

void Device::copy(Direction direction, std::byte* host, uint64_t address, size_t size) {
  if (direction == Direction::kGather) {
    driver_.check(driver_.copy_to_host(host, address, size, stream_), "cuMemcpyDtoHAsync");
  } else {
    driver_.check(driver_.copy_to_device(address, host, size, stream_), "cuMemcpyHtoDAsync");
  }
}

void Device::enqueue(Direction direction, const Segments& segments, Window window, Event& done) {
  Pieces small;
  segments.within(window.offset, window.end(), [&](const Segment& piece) {
    if (!piece.on_device) return;
    if (piece.size < kSmall) return small.push_back(piece);
    copy(direction, window.at(piece.offset), piece.address, piece.size);
  });
  if (direction == Direction::kGather) {
    gather_small(std::move(small), window);
  } else {
    scatter_small(small, window);
  }
  record(done, stream_);
}

// One copy must stay within one allocation. Where the driver cannot tell, nothing is joined.
uint64_t Device::allocation_end(uint64_t address) const {
  uint64_t base = 0;
  size_t size = 0;
  return driver_.address_range(&base, &size, address) == 0 ? base + size : address;
}

// torch's allocator packs small tensors side by side. Each such stretch comes over in one copy,
// gaps included, and is taken apart on the host.
void Device::gather_small(Pieces pieces, Window window) {
  std::sort(pieces.begin(), pieces.end(), [](auto& a, auto& b) { return a.address < b.address; });
  std::unique_lock lock(bounce_mutex_, std::defer_lock);
  Pieces landed;  // Their addresses point into the bounce buffer.
  size_t used = 0;
  const auto unpack = [&] {
    if (landed.empty()) return;
    Event arrived(*this);
    record(arrived, stream_);
    arrived.wait();
    for (const Segment& s : landed) std::memcpy(window.at(s.offset), s.host(), s.size);
    landed.clear();
    used = 0;
  };
  for (auto first = pieces.begin(), next = first; first != pieces.end(); first = next) {
    const uint64_t begin = first->address;
    const uint64_t limit = std::min(allocation_end(begin), begin + kBounce);
    uint64_t end = begin + first->size;
    for (++next; next != pieces.end(); ++next) {
      if (next->address > end + kSmall || next->address + next->size > limit) break;
      end = std::max(end, next->address + next->size);
    }
    if (next - first == 1) {
      copy(Direction::kGather, window.at(first->offset), begin, first->size);
      continue;
    }
    if (!lock) lock.lock();
    if (used + (end - begin) > kBounce) unpack();
    copy(Direction::kGather, bounce_.data() + used, begin, end - begin);
    const auto landing = reinterpret_cast<uint64_t>(bounce_.data() + used);
    for (auto s = first; s != next; ++s) {
      landed.push_back({landing + (s->address - begin), s->offset, s->size, false});
    }
    used += end - begin;
  }
  unpack();
}

// The gaps belong to other tensors, so on the way back only pieces that touch are joined.
void Device::scatter_small(const Pieces& pieces, Window window) {
  for (auto next = pieces.begin(); next != pieces.end();) {
    Segment run = *next++;
    const auto touches = [&] {
      return next != pieces.end() && next->offset == run.end() &&
             next->address == run.address + run.size;
    };
    const uint64_t limit = touches() ? allocation_end(run.address) : 0;
    while (touches() && next->address + next->size <= limit) run.size += next++->size;
    copy(Direction::kScatter, window.at(run.offset), run.address, run.size);
  }
}

}  // namespace tierctl
