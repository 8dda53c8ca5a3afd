// Copies between scattered tensors and one window of a file, on worker threads.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "check_results.h"
#include "segments.h"

namespace tierctl {

constexpr uint64_t kChunk = uint64_t{1} << 20;  // Each chunk of a file has a checksum of its own.

struct JobSpec {
  Direction direction;
  const Segments* segments;
  Window window;  // Starts at a chunk. If its memory is pinned, it is the start of an Arena.
  // Whether a gather checksums the whole window, including the bytes that no segment covers.
  bool checksum;
  unsigned threads;  // An upper limit. With 0, the constructor does the work.
  // Host memory that a gather does not copy, and reads only for a digest of each segment. The
  // offsets are those that the segments would have in a file of their own.
  const Segments* unstaged = nullptr;
  // If not empty, a scatter to the host copies only the chunks that have these checksums.
  std::vector<uint32_t> expected{};
};

// One gather (tensors to window) or scatter (window to tensors), which starts when it is
// constructed. All of its memory must stay valid until it has ended or is destroyed.
class Job {
 public:
  explicit Job(JobSpec spec);
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // Whether the job ended within `seconds`. Throws if it ended with work undone.
  bool wait(double seconds);
  // Stops starting new copies. Returns whether the running ones ended within `seconds`.
  bool cancel(double seconds);
  bool has_ended() const { return workers_->working == 0; }
  uint64_t bytes_done() const { return bytes_done_; }
  // How many bytes at the start of the window are done.
  uint64_t bytes_ready() const;
  // The checksum of each chunk of the window. Throws unless the job is complete.
  const std::vector<uint32_t>& checksums() const;
  // The results for the segments' bytes within the window, if they have checks, and for the
  // unstaged segments. Both throw unless the job is complete.
  const CheckResults& results() const;
  const CheckResults& unstaged_results() const;

 private:
  // The threads and their shared state. A forked child has none of the threads, and must leave all
  // of this untouched.
  struct Workers {
    std::mutex mutex;
    std::condition_variable ended;
    std::vector<std::thread> threads;
    std::atomic<unsigned> working{0};
    std::exception_ptr failure;
  };

  // One unit of work: a part of the window, and a range of the unstaged segments.
  struct Span {
    Window window;
    uint64_t unstaged_begin, unstaged_end;
  };

  bool ends_within(double seconds);
  bool is_complete() const { return bytes_done_ == spec_.window.size + unstaged_size_; }
  void require_complete() const;
  void work() noexcept;
  void work_with_devices();
  void scatter_intact();
  std::optional<Span> claim();
  void mark_done(const Span& span);
  void finish_on_host(const Span& span);
  uint32_t gather_chunk(uint64_t begin, uint64_t end, UnstagedReader& unstaged);

  const pid_t owner_;
  const JobSpec spec_;
  const uint64_t unstaged_size_;
  std::vector<uint32_t> checksums_;
  std::vector<std::atomic<bool>> is_span_done_;
  CheckResults results_, unstaged_results_;
  std::atomic<uint64_t> claimed_{0}, bytes_done_{0};
  std::atomic<bool> stopped_{false};
  std::unique_ptr<Workers> workers_;
};

}  // namespace tierctl
