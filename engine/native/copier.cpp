#include "copier.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <chrono>
#include <system_error>

#include "arena.h"
#include "crc32c.h"
#include "cuda_device.h"

namespace tierctl {
namespace {

constexpr uint64_t kSpan = 4 * kChunk;  // What a thread takes on at a time.
static_assert(Arena::kPinBlock % kSpan == 0, "a copy must not cross two registrations");

// Enough to checksum at the speed of the bus. More would only queue more copies ahead of the
// small ones that training makes itself.
constexpr unsigned kDeviceThreads = 4;

// Without this, a new worker takes the processor from the thread that wants to go on training.
void yield_to_others(std::thread& thread) {
  const sched_param no_priority{};
  pthread_setschedparam(thread.native_handle(), SCHED_BATCH, &no_priority);
}

}  // namespace

Job::Job(JobSpec spec) : owner_(getpid()), spec_(std::move(spec)), crew_(std::make_unique<Crew>()) {
  if (spec_.window.offset % kChunk != 0) throw std::invalid_argument("a window starts at a chunk");
  if (spec_.segments->any_on_device() && !spec_.device) {
    throw std::invalid_argument("a segment is on a device, but no device is given");
  }
  if (spec_.checksum) checksums_.resize((spec_.window.size + kChunk - 1) / kChunk);
  uint64_t threads = std::min<uint64_t>(spec_.threads, (spec_.window.size + kSpan - 1) / kSpan);
  if (spec_.device) threads = std::min<uint64_t>(threads, kDeviceThreads);

  std::unique_lock lock(crew_->mutex);
  try {
    for (; crew_->working < threads; ++crew_->working) {
      yield_to_others(crew_->threads.emplace_back([this] { work(); }));
    }
  } catch (const std::system_error&) {  // The threads that did start can do all the work.
  }
  if (crew_->working > 0) return;
  crew_->working = 1;
  lock.unlock();
  work();
}

Job::~Job() {
  if (getpid() != owner_) {
    (void)crew_.release();
    return;
  }
  stopped_ = true;
  for (std::thread& thread : crew_->threads) thread.join();
}

bool Job::wait(double seconds) {
  std::unique_lock lock(crew_->mutex);
  const std::chrono::duration<double> timeout(seconds);
  if (!crew_->finished.wait_for(lock, timeout, [&] { return crew_->working == 0; })) return false;
  if (crew_->failure) std::rethrow_exception(crew_->failure);
  return true;
}

void Job::work() noexcept {
  std::exception_ptr failure;
  try {
    if (spec_.device) {
      work_with_device();
    } else {
      while (const auto span = claim()) finish_on_host(*span);
    }
  } catch (...) {
    failure = std::current_exception();
    stopped_ = true;
  }
  const std::lock_guard lock(crew_->mutex);
  if (!crew_->failure) crew_->failure = std::move(failure);
  if (--crew_->working == 0) crew_->finished.notify_all();
}

// Each span is checksummed while the next is on the bus.
void Job::work_with_device() {
  Device& device = *spec_.device;
  const Device::Scope scope(device);
  Device::Event arrived[2] = {Device::Event(device), Device::Event(device)};
  const auto start_next = [&](Device::Event& event) {
    const auto span = claim();
    if (span) device.enqueue(spec_.direction, *spec_.segments, *span, event);
    return span;
  };
  try {
    auto span = start_next(arrived[0]);
    for (int turn = 0; span; turn ^= 1) {
      const auto next = start_next(arrived[turn ^ 1]);
      arrived[turn].wait();
      finish_on_host(*span);
      span = next;
    }
  } catch (...) {
    device.drain();
    throw;
  }
}

std::optional<Window> Job::claim() {
  const Window& whole = spec_.window;
  const uint64_t start = claimed_.fetch_add(kSpan);
  if (stopped_ || start >= whole.size) return std::nullopt;
  return Window{whole.data + start, whole.offset + start, std::min(kSpan, whole.size - start)};
}

void Job::finish_on_host(Window span) {
  if (spec_.checksum) {
    for (uint64_t begin = span.offset; begin < span.end(); begin += kChunk) {
      const uint64_t chunk = (begin - spec_.window.offset) / kChunk;
      checksums_[chunk] = gather_chunk(begin, std::min(begin + kChunk, span.end()));
    }
  } else {
    const Kernel& kernel = kernels().front();
    spec_.segments->within(span.offset, span.end(), [&](const Segment& piece) {
      if (piece.on_device) return;
      if (spec_.direction == Direction::kGather) {
        kernel.copy(0, span.at(piece.offset), piece.host(), piece.size);
      } else {
        kernel.copy(0, piece.host(), span.at(piece.offset), piece.size);
      }
    });
  }
  bytes_done_ += span.size;
}

uint32_t Job::gather_chunk(uint64_t begin, uint64_t end) const {
  const Kernel& kernel = kernels().front();
  const Window& window = spec_.window;
  uint32_t crc = 0;
  uint64_t summed = begin;
  spec_.segments->within(begin, end, [&](const Segment& piece) {
    if (piece.on_device || piece.offset < summed) return;
    crc = kernel.sum(crc, window.at(summed), piece.offset - summed);
    crc = kernel.copy(crc, window.at(piece.offset), piece.host(), piece.size);
    summed = piece.end();
  });
  return kernel.sum(crc, window.at(summed), end - summed);
}

}  // namespace tierctl
