// What a test can ask of the fake libcuda.so.1, which pretends to have two GPUs.
//
// Its streams are threads, and run each piece of work as late as CUDA allows: only once someone
// waits for it. So a missing wait leaves bytes uncopied every time. A call that breaks a rule is
// recorded, and refused if the real driver would refuse it.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

// Declares an allocation on a GPU, whose bytes are at `backing`. The two addresses may differ.
void fake_cuda_allocate(int gpu, uint64_t address, void* backing, size_t size);
void fake_cuda_free(uint64_t address);

// One of torch's streams: number 0 is the default, whose handle is null.
uintptr_t fake_cuda_producer(int gpu, int number);
// Queues a kernel there that sets `size` bytes to `byte`.
void fake_cuda_fill(int gpu, int number, uint64_t address, int byte, size_t size);
void fake_cuda_synchronize(int gpu);

// Copies of the allocation at `address`, and all that is queued behind them, wait for the release.
void fake_cuda_hold(uint64_t address);
void fake_cuda_release();

// After `calls_before` more calls, that driver function fails once. Result 700 is permanent.
void fake_cuda_fail(const char* function, int calls_before, int result);
// That driver function reports success and does nothing, as if the engine had left the call out.
void fake_cuda_ignore(const char* function);

// The calls of a driver function, or one of: "pageable copies", "waits with work behind them",
// "most bytes queued", and, of what is still in use, "live handles" and "live registrations".
int64_t fake_cuda_count(const char* name);
// One line for each broken rule.
const char* fake_cuda_violations();
// Forgets the violations, the faults and the counts, except of what is still in use.
void fake_cuda_reset();
}
