// The CUDA context that the engine shares with torch, and the handles that live in it.
#pragma once

#include <sys/types.h>

#include <string>

#include "cuda_driver.h"

namespace tierctl {

// One GPU's primary context. Everything here is safe to use from any thread, leaves that thread's
// own context as it was, and throws CudaError. A forked child may only destroy it.
class Context {
 public:
  using Handle = CudaDriver::Handle;

  Context(const std::string& library, int ordinal);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  // Returns the GPU's address, such as "0000:3B:00.0", or "" if the driver cannot tell.
  std::string pci_address() const;
  // Page-locks host memory, for all GPUs.
  void pin(void* data, size_t size) const;
  void unpin(void* data) const noexcept;
  // Returns the end of the allocation at `address`, which one copy must not cross. Returns
  // `address` itself if the driver cannot tell.
  uint64_t allocation_end(uint64_t address) const;
  // Lets the calling thread use CUDA, from now on, while another thread captures a graph.
  void relax_capture_mode() const;

 private:
  friend class Event;
  friend class Stream;
  class Scope;

  // Makes a call and ignores its failure, which is expected when the driver is shutting down.
  void try_to(CudaDriver::Result (*function)(Handle), Handle handle) const noexcept;

  const pid_t owner_;
  const CudaDriver driver_;
  int device_ = 0;
  Handle handle_ = nullptr;
};

// Marks the point that a stream's queue had reached when this was constructed.
class Event {
 public:
  Event(const Context& context, Context::Handle stream);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void wait() const;

 private:
  friend class Stream;
  explicit Event(const Context& context);

  const Context& context_;
  Context::Handle handle_ = nullptr;
};

// A queue of copies that runs concurrently with torch's streams.
class Stream {
 public:
  explicit Stream(const Context& context);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // Makes later copies wait for all work that is now queued on the stream `producer`.
  void follow(Context::Handle producer);
  void copy_to_host(std::byte* to, uint64_t from, size_t size);
  void copy_to_device(uint64_t to, const std::byte* from, size_t size);
  // Waits until no queued copy can touch memory any more, even after a failure.
  void drain() noexcept;

  Context::Handle handle() const { return handle_; }

 private:
  const Context& context_;
  Context::Handle handle_ = nullptr;
};

}  // namespace tierctl
