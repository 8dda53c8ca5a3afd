#include "cuda_driver.h"

#include <dlfcn.h>

namespace tierctl {

template <typename Function>
void CudaDriver::bind(Function& function, const char* name) {
  function = reinterpret_cast<Function>(dlsym(library_.get(), name));
  if (!function) throw CudaError(std::string("the CUDA driver lacks ") + name);
}

CudaDriver::CudaDriver(const std::string& library) {
  // The driver starts threads of its own, so its code must stay mapped.
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!handle) throw CudaError(dlerror());
  library_.reset(handle, dlclose);
  bind(init, "cuInit");
  bind(error_name, "cuGetErrorName");
  bind(device_get, "cuDeviceGet");
  bind(pci_bus_id, "cuDeviceGetPCIBusId");
  bind(context_retain, "cuDevicePrimaryCtxRetain");
  bind(context_release, "cuDevicePrimaryCtxRelease_v2");
  bind(context_get, "cuCtxGetCurrent");
  bind(context_set, "cuCtxSetCurrent");
  bind(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  bind(host_register, "cuMemHostRegister_v2");
  bind(host_unregister, "cuMemHostUnregister");
  bind(address_range, "cuMemGetAddressRange_v2");
  bind(stream_create, "cuStreamCreate");
  bind(stream_destroy, "cuStreamDestroy_v2");
  bind(stream_wait_event, "cuStreamWaitEvent");
  bind(stream_synchronize, "cuStreamSynchronize");
  bind(event_create, "cuEventCreate");
  bind(event_destroy, "cuEventDestroy_v2");
  bind(event_record, "cuEventRecord");
  bind(event_synchronize, "cuEventSynchronize");
  bind(copy_to_host, "cuMemcpyDtoHAsync_v2");
  bind(copy_to_device, "cuMemcpyHtoDAsync_v2");
  check(init(0), "cuInit");
}

void CudaDriver::check(Result result, const char* call) const {
  if (result == 0) return;
  const char* name = nullptr;
  error_name(result, &name);
  throw CudaError(std::string(call) + " failed: " + (name ? name : std::to_string(result)));
}

}  // namespace tierctl
