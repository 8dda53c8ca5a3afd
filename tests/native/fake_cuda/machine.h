// The fake driver's GPUs: their memory, and streams that put off all work until someone waits for
// it.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "cuda_api.h"

namespace fake_cuda {

constexpr int kGpus = 2;
using Lock = std::unique_lock<std::mutex>;

struct Range {
  uint64_t begin = 0, size = 0;

  uint64_t end() const { return begin + size; }
  bool contains(Range other) const { return begin <= other.begin && other.end() <= end(); }
  bool overlaps(Range other) const { return begin < other.end() && other.begin < end(); }
};

struct Allocation {
  int gpu;
  Range range;
  char* backing;
  bool held = false;
};

struct Queue;

// The moment at which a stream has done that many pieces of work.
struct Point {
  std::shared_ptr<Queue> queue;
  uint64_t count = 0;
};

struct Work {
  std::function<void()> run;
  Range device{}, host{};
  Point after{};
};

struct Queue {
  int gpu = 0;
  std::deque<Work> pending;
  uint64_t done = 0, wanted = 0;
  bool closed = false;
  std::thread thread;

  uint64_t queued() const { return done + pending.size(); }
};

// One mutex guards everything.
struct Machine {
  std::shared_ptr<Queue> open_queue(int gpu);
  void close_queue(Lock& lock, const std::shared_ptr<Queue>& queue);
  const std::shared_ptr<Queue>& producer(int gpu, int number);
  void wait_for(Lock& lock, Point point);

  Allocation* allocation_at(uint64_t address);
  bool is_in_use(Range range, Range Work::* side) const;
  CUresult violation(const std::string& what, CUresult result = CUDA_SUCCESS);

  std::mutex mutex;
  std::condition_variable changed;
  pid_t initialised_by = 0;
  std::map<uint64_t, Allocation> allocations;
  std::map<uint64_t, Range> registrations;
  std::map<void*, std::shared_ptr<Queue>> queues;
  std::map<std::pair<int, int>, std::shared_ptr<Queue>> producers;
  std::map<std::string, int64_t> counts;
  std::string violations;

  std::string ignored, failing;
  int calls_before_failure = 0;
  CUresult failure = CUDA_SUCCESS;
  bool poisoned = false;

 private:
  void serve(Queue& queue);
};

Machine& machine();

}  // namespace fake_cuda
