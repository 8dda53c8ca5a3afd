#include "copier.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <list>
#include <system_error>
#include <utility>

#include "arena.h"
#include "crc32c.h"
#include "cuda_device.h"
#include "numa.h"

namespace tierctl {
namespace {

constexpr uint64_t kSpan = 4 * kChunk;
static_assert(Arena::kPinBlock % kSpan == 0, "a copy must not cross two registrations");

// Streaming stores end with a memory barrier, which costs more than copying a small tensor.
constexpr uint64_t kWorthStreaming = 16 << 10;

// This many threads can checksum as fast as the bus delivers. More threads would only queue more
// copies ahead of the training's own small ones.
constexpr uint64_t kThreadsPerDevice = 8;

uint64_t useful_threads(const JobSpec& spec, uint64_t unstaged_size) {
  const Segments& segments = *spec.segments;
  const uint64_t host_bytes = segments.host_bytes() + unstaged_size;
  // Copying this little takes no longer than starting a thread.
  if (!spec.checksum && segments.device_bytes() == 0 && host_bytes < kChunk) return 0;
  const uint64_t spans = (std::max(spec.window.size, unstaged_size) + kSpan - 1) / kSpan;
  const uint64_t threads = std::min<uint64_t>(spec.threads, spans);
  if (segments.device_bytes() <= host_bytes) return threads;
  return std::min(threads, kThreadsPerDevice * segments.devices().size());
}

// Lowers a worker's priority, so that it does not preempt the training thread.
void yield_to_others(std::thread& thread) {
  const sched_param no_priority{};
  pthread_setschedparam(thread.native_handle(), SCHED_BATCH, &no_priority);
}

// Moves the calling worker to the NUMA node of the job's GPUs, if they share one and hold most of
// the bytes, and if each of the job's `threads` can have a CPU there.
void move_beside_devices(const Segments& segments, uint64_t threads) {
  if (segments.device_bytes() <= segments.host_bytes()) return;
  const std::vector<unsigned>& cpus = segments.devices().front()->local_cpus;
  for (const auto& device : segments.devices()) {
    if (device->local_cpus != cpus) return;
  }
  restrict_thread_to(cpus, threads);
}

// The window's own memory, with a segment for each chunk.
Segments chunks_of(const Window& window) {
  std::vector<Segment> rows;
  for (uint64_t at = window.offset; at < window.end(); at += kChunk) {
    const auto address = reinterpret_cast<uint64_t>(window.at(at));
    rows.push_back({address, at, std::min(kChunk, window.end() - at), kHost});
  }
  return Segments(std::move(rows));
}

std::list<Transfer> start_transfers(const JobSpec& spec, const Window& window) {
  std::list<Transfer> transfers;
  const Segments::Devices& devices = spec.segments->devices();
  for (size_t i = 0; i < devices.size(); ++i) {
    std::vector<Segment> pieces;
    spec.segments->within(window.offset, window.end(), i + 1,
                          [&](const Segment& piece) { pieces.push_back(piece); });
    if (pieces.empty()) continue;
    transfers.emplace_back(*devices[i], window).start(spec.direction, std::move(pieces));
  }
  return transfers;
}

}  // namespace

Job::Job(JobSpec spec)
    : owner_(getpid()),
      spec_(spec),
      unstaged_size_(spec.unstaged ? spec.unstaged->end() : 0),
      is_span_done_((spec.window.size + kSpan - 1) / kSpan),
      results_(spec.checksum && spec.segments->has_checks() ? spec.segments : nullptr),
      unstaged_results_(spec.unstaged),
      workers_(std::make_unique<Workers>()) {
  if (spec_.window.offset % kChunk != 0) throw std::invalid_argument("a window starts at a chunk");
  const bool is_checked = !spec_.expected.empty();
  if (spec_.checksum || is_checked) checksums_.resize((spec_.window.size + kChunk - 1) / kChunk);
  if (is_checked &&
      (spec_.expected.size() != checksums_.size() || spec_.segments->device_bytes())) {
    throw std::invalid_argument("a checked scatter takes a checksum for each chunk, and no device");
  }
  const uint64_t threads = useful_threads(spec_, unstaged_size_);
  workers_->threads.reserve(threads);

  std::unique_lock lock(workers_->mutex);
  try {
    for (; workers_->working < threads; ++workers_->working) {
      yield_to_others(workers_->threads.emplace_back([this, threads] {
        // A new thread may preempt its creator. This blocks it until its priority is lowered.
        std::unique_lock(workers_->mutex).unlock();
        move_beside_devices(*spec_.segments, threads);
        work();
      }));
    }
  } catch (const std::exception&) {  // The threads that did start can do all the work.
  }
  if (workers_->working > 0) return;
  workers_->working = 1;
  lock.unlock();
  work();
}

Job::~Job() {
  if (getpid() != owner_) {
    (void)workers_.release();
    return;
  }
  stopped_ = true;
  for (std::thread& thread : workers_->threads) thread.join();
}

bool Job::wait(double seconds) {
  if (getpid() != owner_) throw std::runtime_error("the copy belongs to the parent process");
  if (!ends_within(seconds)) return false;
  if (workers_->failure) std::rethrow_exception(workers_->failure);
  if (!is_complete()) throw std::runtime_error("the copy was cancelled");
  return true;
}

bool Job::cancel(double seconds) {
  stopped_ = true;
  return getpid() != owner_ || ends_within(seconds);
}

uint64_t Job::bytes_ready() const {
  const auto undone = std::find(is_span_done_.begin(), is_span_done_.end(), false);
  return std::min(spec_.window.size, static_cast<uint64_t>(undone - is_span_done_.begin()) * kSpan);
}

const std::vector<uint32_t>& Job::checksums() const {
  require_complete();
  return checksums_;
}

const CheckResults& Job::results() const {
  require_complete();
  return results_;
}

const CheckResults& Job::unstaged_results() const {
  require_complete();
  return unstaged_results_;
}

void Job::require_complete() const {
  if (!is_complete()) throw std::runtime_error("the copy is not complete");
}

bool Job::ends_within(double seconds) {
  constexpr double kYear = 365 * 86400.0;  // Far more would overflow the clock.
  const std::chrono::duration<double> timeout(std::min(seconds, kYear));
  std::unique_lock lock(workers_->mutex);
  return workers_->ended.wait_for(lock, timeout, [&] { return has_ended(); });
}

void Job::work() noexcept {
  std::exception_ptr failure;
  try {
    if (spec_.segments->device_bytes() > 0) {
      work_with_devices();
    } else if (!spec_.expected.empty()) {
      scatter_intact();
    } else {
      while (const auto span = claim()) finish_on_host(*span);
    }
  } catch (...) {
    failure = std::current_exception();
    stopped_ = true;
  }
  const std::lock_guard lock(workers_->mutex);
  if (!workers_->failure) workers_->failure = std::move(failure);
  if (--workers_->working == 0) workers_->ended.notify_all();
}

// Checksums each span while the next one is being transferred.
void Job::work_with_devices() {
  const auto start = [&](const std::optional<Span>& span) {
    return span ? start_transfers(spec_, span->window) : std::list<Transfer>();
  };
  auto span = claim();
  auto transfers = start(span);
  while (span) {
    const auto next_span = claim();
    auto next_transfers = start(next_span);
    for (Transfer& transfer : transfers) transfer.finish();
    if (stopped_) return;  // After a long wait, the window may belong to another job.
    finish_on_host(*span);
    span = next_span;
    transfers = std::move(next_transfers);
  }
}

// Checksums each chunk in the pass that copies the one before it. So reads from memory overlap
// with writes, and a chunk is still in the cache when it is copied.
void Job::scatter_intact() {
  const Window& whole = spec_.window;
  const Segments chunks = chunks_of(whole);
  CheckResults found(&chunks);
  auto span = claim();
  if (!span) return;
  uint64_t at = span->window.offset;
  UnstagedReader(found, at, std::min(at + kChunk, whole.end())).read_rest();
  while (span) {
    const uint64_t end = std::min(at + kChunk, whole.end()), index = (at - whole.offset) / kChunk;
    const bool ends_span = end == span->window.end();
    const auto next_span = ends_span ? claim() : span;
    const uint64_t next = !next_span ? whole.end() : ends_span ? next_span->window.offset : end;
    UnstagedReader ahead(found, next, std::min(next + kChunk, whole.end()));
    if ((checksums_[index] = found.digest(index)) == spec_.expected[index]) {
      spec_.segments->within(at, end, kHost, [&](const Segment& piece) {
        Pass pass{piece.host(), whole.at(piece.offset), piece.size, 0};
        if (piece.size < kWorthStreaming) {
          std::memcpy(pass.to, pass.from, pass.size);
        } else {
          ahead.read_during(pass);
        }
      });
    }
    ahead.read_rest();
    if (ends_span) mark_done(*span);
    span = next_span;
    at = next;
  }
}

std::optional<Job::Span> Job::claim() {
  const Window& whole = spec_.window;
  const uint64_t start = claimed_.fetch_add(kSpan), end = start + kSpan;
  if (stopped_ || start >= std::max(whole.size, unstaged_size_)) return std::nullopt;
  const uint64_t first = std::min(start, whole.size), last = std::min(end, whole.size);
  return Span{{whole.data + first, whole.offset + first, last - first},
              std::min(start, unstaged_size_),
              std::min(end, unstaged_size_)};
}

void Job::finish_on_host(const Span& span) {
  const Window& window = span.window;
  UnstagedReader unstaged(unstaged_results_, span.unstaged_begin, span.unstaged_end);
  if (spec_.checksum) {
    for (uint64_t begin = window.offset; begin < window.end(); begin += kChunk) {
      const uint64_t chunk = (begin - spec_.window.offset) / kChunk;
      checksums_[chunk] = gather_chunk(begin, std::min(begin + kChunk, window.end()), unstaged);
    }
  } else {
    const Kernel& kernel = kernels().front();
    spec_.segments->within(window.offset, window.end(), kHost, [&](const Segment& piece) {
      std::byte *to = window.at(piece.offset), *from = piece.host();
      if (spec_.direction == Direction::kScatter) std::swap(to, from);
      if (piece.size < kWorthStreaming) {
        std::memcpy(to, from, piece.size);
      } else {
        kernel.copy(0, to, from, piece.size);
      }
    });
  }
  unstaged.read_rest();
  mark_done(span);
}

void Job::mark_done(const Span& span) {
  const Window& window = span.window;
  if (window.size > 0) is_span_done_[(window.offset - spec_.window.offset) / kSpan] = true;
  bytes_done_ += window.size + (span.unstaged_end - span.unstaged_begin);
}

uint32_t Job::gather_chunk(uint64_t begin, uint64_t end, UnstagedReader& unstaged) {
  const Kernel& kernel = kernels().front();
  const Window& window = spec_.window;
  uint32_t crc = 0;
  uint64_t summed = begin;
  spec_.segments->within(begin, end, [&](const Segment& piece, size_t row) {
    const Checks checks = spec_.segments->checks(row);
    const bool is_copied = piece.device == kHost;
    if (piece.offset < summed) return;  // This segment repeats the previous one.
    if (!is_copied && checks.format.width == 0 && !checks.digest) return;  // Checksummed later.
    crc = kernel.sum(crc, window.at(summed), piece.offset - summed);
    std::byte* const place = window.at(piece.offset);
    Pass pass{is_copied ? place : nullptr, is_copied ? piece.host() : place, piece.size, crc,
              checks.format};
    unstaged.read_during(pass);
    if (pass.nonfinite > 0) results_.add_nonfinite(row, pass.nonfinite);
    // Combining is its own inverse, so this removes the preceding bytes from the checksum.
    if (checks.digest) results_.add_crc(row, piece, crc32c_combine(crc, pass.crc, piece.size));
    crc = pass.crc;
    summed = piece.end();
  });
  return kernel.sum(crc, window.at(summed), end - summed);
}

}  // namespace tierctl
