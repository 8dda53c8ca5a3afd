// One GPU, with a stream of the engine's own for copies to and from the host.
#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "arena.h"
#include "cuda_driver.h"
#include "segments.h"

namespace tierctl {

// Safe to use from any thread. Failures throw CudaError.
class Device {
 public:
  // Makes the device's context current on this thread, and puts the previous one back afterwards.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const CudaDriver& driver_;
    CudaDriver::Handle previous_ = nullptr;
    int capture_mode_;
  };

  // A point in a stream. It lives within a Scope, as do all calls that take one.
  class Event {
   public:
    explicit Event(const Device& device);
    ~Event();
    Event(const Event&) = delete;
    Event& operator=(const Event&) = delete;
    void wait() const;

   private:
    friend class Device;
    const CudaDriver& driver_;
    CudaDriver::Handle handle_ = nullptr;
  };

  Device(const std::string& library, int ordinal);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // Later copies start only after all that is queued on the stream `producer` by now.
  void follow(uintptr_t producer);
  // Queues the copies between `window` and those of `segments` that are on the device, then `done`.
  void enqueue(Direction direction, const Segments& segments, Window window, Event& done);
  // Waits until no queued copy can touch memory any more, even after a failure.
  void drain() noexcept;

  void pin(void* data, size_t size);
  void unpin(void* data) noexcept;

 private:
  using Pieces = std::vector<Segment>;

  void record(Event& event, CudaDriver::Handle stream);
  void copy(Direction direction, std::byte* host, uint64_t address, size_t size);
  uint64_t allocation_end(uint64_t address) const;
  void gather_small(Pieces pieces, Window window);
  void scatter_small(const Pieces& pieces, Window window);
  void release() noexcept;

  const pid_t owner_;
  const CudaDriver driver_;
  int device_ = 0;
  CudaDriver::Handle context_ = nullptr, stream_ = nullptr;
  std::mutex bounce_mutex_;
  Arena bounce_;
};

}  // namespace tierctl
