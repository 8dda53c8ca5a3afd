#include "cuda_context.h"

#include <unistd.h>

namespace tierctl {
namespace {

constexpr unsigned kPortable = 1, kNonBlocking = 1, kBlockingSync = 1, kDisableTiming = 2;
constexpr int kRelaxedCapture = 2;

}  // namespace

// Makes the context current on this thread. The capture mode is relaxed, because a graph that torch
// captures on another thread would otherwise forbid our calls.
class Context::Scope {
 public:
  explicit Scope(const Context& context) : driver(context.driver_) {
    driver.check(driver.context_get(&previous_), "cuCtxGetCurrent");
    driver.check(driver.context_set(context.handle_), "cuCtxSetCurrent");
    driver.exchange_capture_mode(&capture_mode_);
  }
  ~Scope() {
    driver.exchange_capture_mode(&capture_mode_);
    driver.context_set(previous_);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  const CudaDriver& driver;

 private:
  Handle previous_ = nullptr;
  int capture_mode_ = kRelaxedCapture;
};

Context::Context(const std::string& library, int ordinal) : owner_(getpid()), driver_(library) {
  driver_.check(driver_.device_get(&device_, ordinal), "cuDeviceGet");
  driver_.check(driver_.context_retain(&handle_, device_), "cuDevicePrimaryCtxRetain");
}

Context::~Context() {
  if (getpid() == owner_) driver_.context_release(device_);
}

std::string Context::pci_address() const {
  char address[32] = {};
  return driver_.pci_bus_id(address, sizeof address - 1, device_) == 0 ? address : "";
}

void Context::pin(void* data, size_t size) const {
  const Scope scope(*this);
  driver_.check(driver_.host_register(data, size, kPortable), "cuMemHostRegister");
}

void Context::unpin(void* data) const noexcept { try_to(driver_.host_unregister, data); }

uint64_t Context::allocation_end(uint64_t address) const {
  const Scope scope(*this);
  uint64_t base = 0;
  size_t size = 0;
  return driver_.address_range(&base, &size, address) == 0 ? base + size : address;
}

void Context::relax_capture_mode() const {
  int mode = kRelaxedCapture;
  driver_.check(driver_.exchange_capture_mode(&mode), "cuThreadExchangeStreamCaptureMode");
}

void Context::try_to(CudaDriver::Result (*function)(Handle), Handle handle) const noexcept {
  if (getpid() != owner_) return;
  try {
    const Scope scope(*this);
    function(handle);
  } catch (const CudaError&) {
  }
}

Event::Event(const Context& context) : context_(context) {
  const Context::Scope scope(context_);
  scope.driver.check(scope.driver.event_create(&handle_, kBlockingSync | kDisableTiming),
                     "cuEventCreate");
}

Event::Event(const Context& context, Context::Handle stream) : Event(context) {
  const Context::Scope scope(context_);
  scope.driver.check(scope.driver.event_record(handle_, stream), "cuEventRecord");
}

Event::~Event() { context_.try_to(context_.driver_.event_destroy, handle_); }

void Event::wait() const {
  const Context::Scope scope(context_);
  scope.driver.check(scope.driver.event_synchronize(handle_), "cuEventSynchronize");
}

Stream::Stream(const Context& context) : context_(context) {
  const Context::Scope scope(context_);
  scope.driver.check(scope.driver.stream_create(&handle_, kNonBlocking), "cuStreamCreate");
}

Stream::~Stream() { context_.try_to(context_.driver_.stream_destroy, handle_); }

void Stream::follow(Context::Handle producer) {
  const Event produced(context_, producer);
  const Context::Scope scope(context_);
  scope.driver.check(scope.driver.stream_wait_event(handle_, produced.handle_, 0),
                     "cuStreamWaitEvent");
}

void Stream::copy_to_host(std::byte* to, uint64_t from, size_t size) {
  const Context::Scope scope(context_);
  scope.driver.check(scope.driver.copy_to_host(to, from, size, handle_), "cuMemcpyDtoHAsync");
}

void Stream::copy_to_device(uint64_t to, const std::byte* from, size_t size) {
  const Context::Scope scope(context_);
  scope.driver.check(scope.driver.copy_to_device(to, from, size, handle_), "cuMemcpyHtoDAsync");
}

void Stream::drain() noexcept { context_.try_to(context_.driver_.stream_synchronize, handle_); }

}  // namespace tierctl
