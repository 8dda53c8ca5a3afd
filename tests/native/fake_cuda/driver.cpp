// The functions of libcuda.so.1 that the engine calls, each with the rules that hold for it.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "machine.h"

using namespace fake_cuda;

struct CUctx_st {
  int gpu, references;
};

struct CUevent_st {
  int gpu;
  Point recorded;
};

namespace {

Machine& m = machine();
CUctx_st contexts[kGpus] = {{0, 0}, {1, 0}};
thread_local CUcontext current = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Runs `body` unless a fault is due. `name` is the function's symbol, less any version suffix.
template <typename Body>
CUresult call(std::string name, Body body) {
  name = name.substr(0, name.find('_'));
  Lock lock(m.mutex);
  ++m.counts[name];
  if (m.ignored == name) return CUDA_SUCCESS;
  if (name != "cuInit" && m.initialised_by != getpid()) {
    return m.violation(name + " before cuInit, or in a forked child", CUDA_ERROR_NOT_INITIALIZED);
  }
  if (m.failing == name && m.calls_before_failure-- == 0) {
    m.poisoned = m.failure == CUDA_ERROR_ILLEGAL_ADDRESS;
    // The real GPU abandons its queues too.
    for (auto& [handle, queue] : m.queues) {
      for (Work& work : queue->pending) work = m.poisoned ? Work{} : work;
    }
    return m.failure;
  }
  return body(lock);
}

// For calls that work in the thread's context. Another thread is always taken to be capturing.
template <typename Body>
CUresult call_in_context(const std::string& name, Body body) {
  return call(name, [&](Lock& lock) {
    if (!current || current->references == 0) {
      return m.violation(name + " without a context", CUDA_ERROR_INVALID_CONTEXT);
    }
    if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
      return m.violation(name + " during a capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    // Unlike a real process, one that is poisoned may clean up, since other tests follow in it.
    const bool cleans_up = name.find("Destroy") != name.npos || name == "cuMemHostUnregister";
    return m.poisoned && !cleans_up ? CUDA_ERROR_ILLEGAL_ADDRESS : body(lock);
  });
}

template <typename Body>
CUresult call_on_stream(const std::string& name, CUstream stream, Body body) {
  return call_in_context(name, [&](Lock& lock) {
    const auto found = m.queues.find(stream ? stream : (void*)m.producer(current->gpu, 0).get());
    if (found == m.queues.end() || found->second->gpu != current->gpu) {
      return m.violation(name + " on a stream of no or another context", CUDA_ERROR_INVALID_HANDLE);
    }
    return body(lock, std::shared_ptr(found->second));
  });
}

CUresult succeed_if(bool kept, const std::string& otherwise) {
  return kept ? CUDA_SUCCESS : m.violation(otherwise);
}

bool touches_a_registration(Range host) {
  return std::any_of(m.registrations.begin(), m.registrations.end(),
                     [&](const auto& entry) { return entry.second.overlaps(host); });
}

bool is_within_one_registration(Range host) {
  return std::any_of(m.registrations.begin(), m.registrations.end(),
                     [&](const auto& entry) { return entry.second.contains(host); });
}

CUresult queue_copy(const char* name, CUstream stream, char* host, Range device, bool to_host) {
  return call_on_stream(name, stream, [&](Lock&, const std::shared_ptr<Queue>& queue) {
    const Allocation* allocation = m.allocation_at(device.begin);
    if (!allocation || !allocation->range.contains(device) || allocation->gpu != queue->gpu) {
      return m.violation("a copy is not within one allocation of its GPU",
                         CUDA_ERROR_INVALID_VALUE);
    }
    const Range on_host{reinterpret_cast<uint64_t>(host), device.size};
    if (!touches_a_registration(on_host)) {
      ++m.counts["pageable copies"];
    } else if (!is_within_one_registration(on_host)) {
      return m.violation("a copy crosses the edge of a registration", CUDA_ERROR_INVALID_VALUE);
    }
    char* const backing = allocation->backing + (device.begin - allocation->range.begin);
    const auto copy = [=] {
      std::memcpy(to_host ? host : backing, to_host ? backing : host, device.size);
    };
    queue->pending.push_back({copy, device, on_host});
    int64_t queued = 0;
    for (const Work& work : queue->pending) queued += work.host.size;
    m.counts["most bytes queued"] = std::max(m.counts["most bytes queued"], queued);
    return succeed_if(stream, "a copy is on the default stream, where it holds up training");
  });
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) {
  return call(__func__, [](Lock&) {
    if (!m.initialised_by) m.initialised_by = getpid();
    return m.initialised_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  });
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name = result == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                               : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, [&](Lock&) {
    *device = ordinal;
    return 0 <= ordinal && ordinal < kGpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult cuDeviceGetPCIBusId(char* address, int size, CUdevice device) {
  return call(__func__, [&](Lock&) {
    std::snprintf(address, static_cast<size_t>(size), "0000:%02X:00.0", 0x3A + device);
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(__func__, [&](Lock&) {
    ++(*context = &contexts[device])->references;
    ++m.counts["live handles"];
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call(__func__, [&](Lock&) {
    --m.counts["live handles"];
    return succeed_if(contexts[device].references-- > 0, "torch's own reference was released");
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call(__func__, [&](Lock&) {
    *context = current;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return call(__func__, [&](Lock&) {
    current = context;
    return CUDA_SUCCESS;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, [&](Lock&) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostRegister(void* data, size_t size, unsigned flags) {
  return call_in_context(__func__, [&](Lock&) {
    const Range range{reinterpret_cast<uint64_t>(data), size};
    if (touches_a_registration(range)) {
      return m.violation("memory was registered twice", CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    }
    m.registrations[range.begin] = range;
    return succeed_if(flags == CU_MEMHOSTREGISTER_PORTABLE, "a registration is for one GPU only");
  });
}

CUresult cuMemHostUnregister(void* data) {
  return call_in_context(__func__, [&](Lock&) {
    const auto entry = m.registrations.extract(reinterpret_cast<uint64_t>(data));
    if (!entry) return m.violation("no such registration", CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    return succeed_if(!m.is_in_use(entry.mapped(), &Work::host), "unregistered during a copy");
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return call_in_context(__func__, [&](Lock&) {
    const Allocation* allocation = m.allocation_at(address);
    if (!allocation) return CUDA_ERROR_NOT_FOUND;
    *base = allocation->range.begin;
    *size = allocation->range.size;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call_in_context(__func__, [&](Lock&) {
    *stream = reinterpret_cast<CUstream>(m.open_queue(current->gpu).get());
    ++m.counts["live handles"];
    return succeed_if(flags == CU_STREAM_NON_BLOCKING, "a stream holds up the default stream");
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call_on_stream(__func__, stream, [&](Lock& lock, const std::shared_ptr<Queue>& queue) {
    const bool idle = std::none_of(queue->pending.begin(), queue->pending.end(),
                                   [](const Work& work) { return bool(work.run); });
    m.close_queue(lock, queue);
    --m.counts["live handles"];
    return succeed_if(idle, "a stream was destroyed with copies that nobody waited for");
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call_on_stream(__func__, stream, [&](Lock&, const std::shared_ptr<Queue>& queue) {
    queue->pending.push_back({{}, {}, {}, event->recorded});
    return succeed_if(bool(event->recorded.queue), "a stream waits for an unrecorded event");
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call_on_stream(__func__, stream, [&](Lock& lock, const std::shared_ptr<Queue>& queue) {
    m.wait_for(lock, {queue, queue->queued()});
    return CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return call_in_context(__func__, [&](Lock&) {
    *event = new CUevent_st{current->gpu, {}};
    ++m.counts["live handles"];
    return succeed_if(flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING),
                      "an event spins when waited for, or keeps time");
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call_in_context(__func__, [&](Lock&) {
    delete event;
    --m.counts["live handles"];
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call_on_stream(__func__, stream, [&](Lock&, const std::shared_ptr<Queue>& queue) {
    if (event->gpu != queue->gpu) {
      return m.violation("an event was recorded in another context", CUDA_ERROR_INVALID_HANDLE);
    }
    event->recorded = {queue, queue->queued()};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call_in_context(__func__, [&](Lock& lock) {
    const Point point = event->recorded;
    if (!point.queue) return m.violation("a thread waits for an unrecorded event");
    if (point.queue->queued() > point.count) ++m.counts["waits with work behind them"];
    m.wait_for(lock, point);
    return m.poisoned ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return queue_copy(__func__, stream, static_cast<char*>(to), {from, size}, true);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return queue_copy(__func__, stream, (char*)from, {to, size}, false);
}
}
