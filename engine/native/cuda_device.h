// One GPU, and the copies between its tensors and a window of host memory.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "arena.h"
#include "cuda_context.h"
#include "segments.h"

namespace tierctl {

// The engine's handle on one GPU. It allocates no memory there, and is safe to use from any thread.
// Failures throw CudaError.
class Device {
 public:
  Device(const std::string& library, int ordinal);

  // Makes later copies wait for all work that is now queued on the stream `producer`.
  void follow(uintptr_t producer) { stream_.follow(reinterpret_cast<Context::Handle>(producer)); }
  const std::shared_ptr<const Context>& context() const { return context_; }

  // The CPUs of the GPU's NUMA node, on which its copy threads run. Set them before the first copy.
  std::vector<unsigned> local_cpus;

 private:
  friend class Transfer;

  // Returns a pinned buffer for copying small tensors together, or null if all are in use.
  std::byte* borrow_bounce();
  void return_bounce(std::byte* bounce);

  const std::shared_ptr<const Context> context_;
  Stream stream_;
  Arena bounce_memory_;
  std::mutex mutex_;
  std::vector<std::byte*> idle_bounces_;
};

// One batch of copies. Once it is finished or destroyed, none of them touches memory any more.
class Transfer {
 public:
  Transfer(Device& device, Window window) : device_(device), window_(window) {}
  ~Transfer();
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  // `pieces` are on the device and within the window, in file order.
  void start(Direction direction, std::vector<Segment> pieces);
  void finish();

 private:
  void gather(std::vector<Segment> pieces);
  void gather_together(const Segment* first, const Segment* last, uint64_t size);
  void scatter(const std::vector<Segment>& pieces);
  void unpack_bounce();

  Device& device_;
  const Window window_;
  std::optional<Event> done_;
  bool finished_ = false;
  std::byte* bounce_ = nullptr;
  size_t bounce_used_ = 0;
  std::vector<Segment> bounced_;  // Their addresses point into `bounce_`.
};

}  // namespace tierctl
