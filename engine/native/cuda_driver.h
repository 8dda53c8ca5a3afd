// The few functions of the CUDA driver that the engine calls, looked up at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace tierctl {

struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class CudaDriver {
 public:
  using Handle = void*;  // A context, a stream or an event.
  using Result = int;

  explicit CudaDriver(const std::string& library);

  // Throws a CudaError that names `call`, unless `result` is success.
  void check(Result result, const char* call) const;

  Result (*init)(unsigned);
  Result (*error_name)(Result, const char**);
  Result (*device_get)(int*, int);
  Result (*pci_bus_id)(char*, int, int);
  Result (*context_retain)(Handle*, int);
  Result (*context_release)(int);
  Result (*context_get)(Handle*);
  Result (*context_set)(Handle);
  Result (*exchange_capture_mode)(int*);
  Result (*host_register)(void*, size_t, unsigned);
  Result (*host_unregister)(void*);
  Result (*address_range)(uint64_t*, size_t*, uint64_t);
  Result (*stream_create)(Handle*, unsigned);
  Result (*stream_destroy)(Handle);
  Result (*stream_wait_event)(Handle, Handle, unsigned);
  Result (*stream_synchronize)(Handle);
  Result (*event_create)(Handle*, unsigned);
  Result (*event_destroy)(Handle);
  Result (*event_record)(Handle, Handle);
  Result (*event_synchronize)(Handle);
  Result (*copy_to_host)(void*, uint64_t, size_t, Handle);
  Result (*copy_to_device)(uint64_t, const void*, size_t, Handle);

 private:
  template <typename Function>
  void bind(Function& function, const char* name);

  std::shared_ptr<void> library_;
};

}  // namespace tierctl
