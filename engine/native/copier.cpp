#include "copier.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <chrono>
#include <list>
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
constexpr uint64_t kThreadsPerDevice = 4;

uint64_t useful_threads(const JobSpec& spec) {
  const Segments& segments = *spec.segments;
  // Copying this little takes no longer than starting a thread.
  if (!spec.checksum && segments.device_bytes() == 0 && segments.host_bytes() < kChunk) return 0;
  const uint64_t threads = std::min<uint64_t>(spec.threads, (spec.window.size + kSpan - 1) / kSpan);
  if (segments.device_bytes() <= segments.host_bytes()) return threads;
  return std::min(threads, kThreadsPerDevice * segments.devices().size());
}

// Without this, a new worker takes the processor from the thread that wants to go on training.
void yield_to_others(std::thread& thread) {
  const sched_param no_priority{};
  pthread_setschedparam(thread.native_handle(), SCHED_BATCH, &no_priority);
}

std::list<Transfer> start_transfers(const JobSpec& spec, std::optional<Window> span) {
  std::list<Transfer> transfers;
  const Segments::Devices& devices = spec.segments->devices();
  for (size_t i = 0; span && i < devices.size(); ++i) {
    std::vector<Segment> pieces;
    spec.segments->within(span->offset, span->end(), i + 1,
                          [&](const Segment& piece) { pieces.push_back(piece); });
    if (pieces.empty()) continue;
    transfers.emplace_back(*devices[i], *span).start(spec.direction, std::move(pieces));
  }
  return transfers;
}

}  // namespace

Job::Job(JobSpec spec) : owner_(getpid()), spec_(spec), crew_(std::make_unique<Crew>()) {
  if (spec_.window.offset % kChunk != 0) throw std::invalid_argument("a window starts at a chunk");
  if (spec_.checksum) checksums_.resize((spec_.window.size + kChunk - 1) / kChunk);
  const uint64_t threads = useful_threads(spec_);
  crew_->threads.reserve(threads);

  std::unique_lock lock(crew_->mutex);
  try {
    for (; crew_->working < threads; ++crew_->working) {
      yield_to_others(crew_->threads.emplace_back([this] {
        // A new thread may run at once in its creator's place. This holds it until it has yielded.
        std::unique_lock(crew_->mutex).unlock();
        work();
      }));
    }
  } catch (const std::exception&) {  // The threads that did start can do all the work.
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
  if (getpid() != owner_) throw std::runtime_error("the copy belongs to the parent process");
  if (!ends_within(seconds)) return false;
  if (crew_->failure) std::rethrow_exception(crew_->failure);
  if (bytes_done_ != spec_.window.size) throw std::runtime_error("the copy was cancelled");
  return true;
}

bool Job::cancel(double seconds) {
  stopped_ = true;
  return getpid() != owner_ || ends_within(seconds);
}

const std::vector<uint32_t>& Job::checksums() const {
  if (bytes_done_ != spec_.window.size) throw std::runtime_error("the copy is not complete");
  return checksums_;
}

bool Job::ends_within(double seconds) {
  constexpr double kYear = 365 * 86400.0;  // Far more would overflow the clock.
  const std::chrono::duration<double> timeout(std::min(seconds, kYear));
  std::unique_lock lock(crew_->mutex);
  return crew_->ended.wait_for(lock, timeout, [&] { return has_ended(); });
}

void Job::work() noexcept {
  std::exception_ptr failure;
  try {
    if (spec_.segments->device_bytes() > 0) {
      work_with_devices();
    } else {
      while (const auto span = claim()) finish_on_host(*span);
    }
  } catch (...) {
    failure = std::current_exception();
    stopped_ = true;
  }
  const std::lock_guard lock(crew_->mutex);
  if (!crew_->failure) crew_->failure = std::move(failure);
  if (--crew_->working == 0) crew_->ended.notify_all();
}

// Each span is checksummed while the next is on the bus.
void Job::work_with_devices() {
  auto span = claim();
  auto transfers = start_transfers(spec_, span);
  while (span) {
    const auto next_span = claim();
    auto next_transfers = start_transfers(spec_, next_span);
    for (Transfer& transfer : transfers) transfer.finish();
    if (stopped_) return;  // The wait may have been long, and the window given to another job.
    finish_on_host(*span);
    span = next_span;
    transfers = std::move(next_transfers);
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
    spec_.segments->within(span.offset, span.end(), kHost, [&](const Segment& piece) {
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
  spec_.segments->within(begin, end, kHost, [&](const Segment& piece) {
    if (piece.offset < summed) return;  // It repeats the one before.
    crc = kernel.sum(crc, window.at(summed), piece.offset - summed);
    crc = kernel.copy(crc, window.at(piece.offset), piece.host(), piece.size);
    summed = piece.end();
  });
  return kernel.sum(crc, window.at(summed), end - summed);
}

}  // namespace tierctl
