// After each test, main.cpp checks that no rule was broken and that every handle was given back.
#include <sys/mman.h>
#include <unistd.h>

#include "fake_cuda/cuda_api.h"
#include "gpu_sample.h"

extern "C" CUresult cuCtxGetCurrent(CUcontext*);

using namespace tierctl;

namespace {

constexpr uint64_t kGpu = 1, kOtherGpu = 2;
constexpr auto count = fake_cuda_count;

// A sample, with pinned memory for its file.
struct PinnedSample {
  explicit PinnedSample(GpuSample& sample, Segments::Devices devices = {open_gpu()})
      : sample(sample), segments(sample.rows, devices), arena(sample.size) {
    arena.pin(devices.front()->context());
  }

  Job start(Direction direction, unsigned threads) {
    const bool checksum = direction == Direction::kGather;
    return Job({direction, &segments, {arena.data(), 0, arena.size()}, checksum, threads});
  }

  void check_gather(unsigned threads) {
    Job job = start(Direction::kGather, threads);
    CHECK(job.wait(kCancelTimeout));
    CHECK(sample.matches(arena.data()));
    CHECK(job.checksums() == checksums_of(arena.data(), arena.size()));
    CHECK(count("pageable copies") == 0);
  }

  void check_scatter() {
    const Bytes file = random_bytes(arena.size());
    std::memcpy(arena.data(), file.data(), file.size());
    CHECK(start(Direction::kScatter, 0).wait(0));
    CHECK(sample.matches(file.data()));
    CHECK(count("pageable copies") == 0);
  }

  GpuSample& sample;
  const Segments segments;
  Arena arena;
};

// As torch's allocator packs them, but in the file in another order.
uint64_t add_small_tensors(GpuSample& sample, size_t number, size_t size, size_t stride) {
  const uint64_t base = sample.allocate(kGpu, number * stride);
  for (size_t i = 0; i < number; ++i) sample.append(base + i * 7 % number * stride, size);
  return base;
}

void wait_until_a_thread_waits() {
  while (count("cuEventSynchronize") == 0) std::this_thread::yield();
}

}  // namespace

TEST(gpu_and_host_tensors_go_both_ways_together) {
  GpuSample sample;
  sample.add(kHost, 4096);
  sample.add(kGpu, 5 * kChunk + 1);
  add_small_tensors(sample, 10, 100, 512);
  sample.add(kOtherGpu, 3 * kChunk);
  sample.add(kHost, kChunk + 9);
  sample.add(kOtherGpu, 4);
  PinnedSample pinned(sample, {open_gpu(0), open_gpu(1)});
  for (const unsigned threads : {0, 4}) {
    pinned.check_scatter();
    std::memset(pinned.arena.data(), 0, sample.size);
    pinned.check_gather(threads);
  }
}

TEST(gpu_copies_follow_the_producer_and_no_other_stream) {
  for (const int producer : {0, 1}) {
    GpuSample sample;
    const uint64_t produced = sample.add(kGpu, 1000), unrelated = sample.allocate(kGpu, 1000);
    PinnedSample pinned(sample);
    fake_cuda_fill(0, producer, produced, 7, 1000);
    fake_cuda_fill(0, 1 - producer, unrelated, 8, 1000);
    pinned.segments.devices()[0]->follow(fake_cuda_producer(0, producer));
    fake_cuda_fill(0, producer, unrelated, 9, 1000);
    fake_cuda_hold(unrelated);
    pinned.check_gather(1);
    CHECK(same(pinned.arena.data(), Bytes(1000, std::byte{7}).data(), 1000));
    fake_cuda_release();
    fake_cuda_synchronize(0);
  }
}

TEST(gpu_chunks_are_checksummed_while_the_next_are_in_flight) {
  GpuSample sample;
  for (int span = 0; span < 3; ++span) {
    add_small_tensors(sample, 4, 256, 512);
    sample.add(kGpu, 4 * kChunk - 1024);
  }
  PinnedSample(sample).check_gather(1);
  CHECK(count("cuEventSynchronize") == 3 && count("waits with work behind them") == 2);
  CHECK(count("most bytes queued") < int64_t{9 * kChunk});
}

TEST(gpu_tensors_that_are_small_come_over_together) {
  GpuSample sample;
  add_small_tensors(sample, 2000, 40, 512);
  PinnedSample(sample).check_gather(2);
  CHECK(count("cuMemcpyDtoHAsync") == 1);
}

TEST(gpu_tensors_that_are_small_may_outgrow_the_bounce_buffer) {
  GpuSample sample;
  add_small_tensors(sample, 200, 12, 32 << 10);
  PinnedSample(sample).check_gather(2);
  CHECK(count("cuMemcpyDtoHAsync") == 4);
}

TEST(gpu_tensors_come_one_by_one_when_no_bounce_buffer_is_free) {
  GpuSample sample;
  add_small_tensors(sample, 3, 8, 512);
  const auto gpu = open_gpu();
  std::list<Bytes> files;
  std::list<Transfer> transfers;
  for (int i = 0; i < 9; ++i) {
    const Window window{files.emplace_back(sample.size).data(), 0, sample.size};
    transfers.emplace_back(*gpu, window).start(Direction::kGather, sample.rows);
  }
  for (Transfer& transfer : transfers) transfer.finish();
  for (const Bytes& file : files) CHECK(sample.matches(file.data()));
  CHECK(count("cuMemcpyDtoHAsync") == 8 + 3);
}

TEST(gpu_copies_stay_within_one_allocation) {
  GpuSample sample;
  for (int i = 0; i < 5; ++i) sample.add(kGpu, 512);
  PinnedSample pinned(sample);
  pinned.check_gather(0);
  pinned.check_scatter();
  CHECK(count("cuMemcpyDtoHAsync") == 5 && count("cuMemcpyHtoDAsync") == 5);
}

TEST(gpu_tensors_that_overlap_are_each_gathered_whole) {
  GpuSample sample;
  const uint64_t base = sample.add(kGpu, 5000);
  sample.append(base + 100, 10);
  sample.append(base, 1);
  PinnedSample(sample).check_gather(0);
}

TEST(gpu_scatter_joins_tensors_that_touch_and_spares_the_gaps) {
  GpuSample sample;
  const uint64_t base = sample.allocate(kGpu, 4096);
  for (const uint64_t at : {0, 512, 1024, 2048}) sample.append(base + at, 512);
  const Bytes gap(sample.bytes_at(base + 1536), sample.bytes_at(base + 2048));
  PinnedSample(sample).check_scatter();
  CHECK(count("cuMemcpyHtoDAsync") == 2);
  CHECK(same(sample.bytes_at(base + 1536), gap.data(), gap.size()));
}

TEST(gpu_work_leaves_the_context_of_the_caller_as_it_was) {
  GpuSample sample;
  sample.add(kGpu, 10);
  PinnedSample(sample).check_gather(0);
  CUcontext context = nullptr;
  CHECK(cuCtxGetCurrent(&context) == CUDA_SUCCESS && context == nullptr);
}

TEST(gpu_is_not_waited_for_by_a_job_that_has_nothing_there) {
  GpuSample sample;
  sample.add(kHost, 2 * kChunk);
  PinnedSample(sample).check_gather(1);
  CHECK(count("cuEventSynchronize") == 0);
}

TEST(gpu_pins_an_arena_once_and_again_only_where_it_changed) {
  const auto gpu = open_gpu();
  const int fd = memfd_create("slot", 0);
  Arena arena(fd, kChunk);
  const auto registrations_after = [&](size_t size) {
    const int64_t before = count("cuMemHostRegister");
    arena.resize(size);
    arena.pin(gpu->context());
    return count("cuMemHostRegister") - before;
  };
  CHECK(registrations_after(100000) == 1);
  CHECK(registrations_after(100000) == 0);
  CHECK(registrations_after(100001) == 0);
  CHECK(registrations_after(300000) == 1);
  CHECK(registrations_after(1000) == 1);
  CHECK(ftruncate(fd, 0) == 0);
  CHECK(registrations_after(1000) == 1);
  close(fd);
}

TEST(gpu_failures_are_reported_and_leave_no_copy_behind) {
  GpuSample sample;
  sample.add(kGpu, 5 * kChunk);
  add_small_tensors(sample, 3, 8, 512);
  PinnedSample pinned(sample);
  for (const char* call :
       {"cuMemcpyDtoHAsync", "cuEventCreate", "cuEventRecord", "cuEventSynchronize"}) {
    for (const int calls_before : {0, 1}) {
      fake_cuda_fail(call, calls_before, CUDA_ERROR_OUT_OF_MEMORY);
      Job job = pinned.start(Direction::kGather, 1 + calls_before);
      const std::string message = std::string(call) + " failed: CUDA_ERROR_OUT_OF_MEMORY";
      CHECK(throws<CudaError>(message.c_str(), [&] { job.wait(kCancelTimeout); }));
      CHECK(throws<std::runtime_error>("not complete", [&] { job.checksums(); }));
      // Unregistering memory with a copy still queued would break a rule.
      pinned.segments.devices()[0]->context()->unpin(pinned.arena.data());
      pinned.segments.devices()[0]->context()->pin(pinned.arena.data(), pinned.arena.size());
    }
  }
  pinned.check_gather(2);
}

TEST(gpu_that_cannot_be_opened_leaks_nothing) {
  CHECK(throws<CudaError>("no-such-library", [] { Device("no-such-library.so", 0); }));
  CHECK(throws<CudaError>("lacks cuInit", [] { Device("libm.so.6", 0); }));
  CHECK(throws<CudaError>("cuDeviceGet failed: 101", [] { open_gpu(5); }));
  for (const char* call :
       {"cuInit", "cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuMemHostRegister"}) {
    fake_cuda_fail(call, 0, CUDA_ERROR_OUT_OF_MEMORY);
    CHECK(throws<CudaError>(call, [] { open_gpu(); }));
  }
}

TEST(gpu_job_that_is_cancelled_stops_and_never_passes_for_complete) {
  GpuSample sample;
  const uint64_t tensor = sample.add(kGpu, 13 * kChunk);
  PinnedSample pinned(sample);
  fake_cuda_hold(tensor);
  Job job = pinned.start(Direction::kGather, 1);
  wait_until_a_thread_waits();
  CHECK(!job.wait(0) && !job.cancel(0));
  fake_cuda_release();
  CHECK(job.cancel(kCancelTimeout));
  CHECK(count("cuMemcpyDtoHAsync") == 2 && job.bytes_done() == 0);
  CHECK(throws<std::runtime_error>("cancelled", [&] { job.wait(0); }));
}
