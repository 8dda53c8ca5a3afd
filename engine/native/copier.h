// A copy between scattered tensors and one window of a file, on threads of its own.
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

#include "segments.h"

namespace tierctl {

constexpr uint64_t kChunk = uint64_t{1} << 20;  // Each chunk of a file has a checksum of its own.

struct JobSpec {
  Direction direction;
  const Segments* segments;
  Window window;  // Starts at a chunk. If its memory is pinned, it is the start of an Arena.
  // A gather can checksum the whole window. What no segment covers is summed as it lies there.
  bool checksum;
  unsigned threads;  // At most. With none, the constructor does the work.
};

// Starts when constructed. All memory must stay valid until it has ended or is destroyed.
class Job {
 public:
  explicit Job(JobSpec spec);
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // Whether the job ended within `seconds`. Throws if it ended with work undone.
  bool wait(double seconds);
  // Starts no more copies. Returns whether those under way ended within `seconds`.
  bool cancel(double seconds);
  bool has_ended() const { return crew_->working == 0; }
  uint64_t bytes_done() const { return bytes_done_; }
  // One per chunk of the window. Throws unless the job is complete.
  const std::vector<uint32_t>& checksums() const;

 private:
  // A forked child has none of the threads, and must leave all of this untouched.
  struct Crew {
    std::mutex mutex;
    std::condition_variable ended;
    std::vector<std::thread> threads;
    std::atomic<unsigned> working{0};
    std::exception_ptr failure;
  };

  bool ends_within(double seconds);
  void work() noexcept;
  void work_with_devices();
  std::optional<Window> claim();
  void finish_on_host(Window span);
  uint32_t gather_chunk(uint64_t begin, uint64_t end) const;

  const pid_t owner_;
  const JobSpec spec_;
  std::vector<uint32_t> checksums_;
  std::atomic<uint64_t> claimed_{0}, bytes_done_{0};
  std::atomic<bool> stopped_{false};
  std::unique_ptr<Crew> crew_;
};

}  // namespace tierctl
