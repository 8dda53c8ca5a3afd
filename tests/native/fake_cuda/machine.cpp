#include "machine.h"

#include <algorithm>
#include <cstring>

#include "fake_cuda.h"

namespace fake_cuda {

// Never destroyed, since the threads of the producers' streams outlive main.
Machine& machine() {
  static Machine* const instance = new Machine;
  return *instance;
}

std::shared_ptr<Queue> Machine::open_queue(int gpu) {
  auto queue = std::make_shared<Queue>();
  queue->gpu = gpu;
  queue->thread = std::thread([this, served = queue.get()] { serve(*served); });
  return queues[queue.get()] = queue;
}

void Machine::close_queue(Lock& lock, const std::shared_ptr<Queue>& queue) {
  queues.erase(queue.get());
  queue->closed = true;
  changed.notify_all();
  lock.unlock();
  queue->thread.join();
  lock.lock();
}

const std::shared_ptr<Queue>& Machine::producer(int gpu, int number) {
  auto& queue = producers[{gpu, number}];
  if (!queue) (queue = open_queue(gpu))->thread.detach();
  return queue;
}

void Machine::wait_for(Lock& lock, Point point) {
  if (!point.queue) return;
  point.queue->wanted = std::max(point.queue->wanted, point.count);
  changed.notify_all();
  changed.wait(lock, [&] { return point.queue->done >= point.count; });
}

void Machine::serve(Queue& queue) {
  const auto may_run = [&] {
    if (queue.done == queue.wanted) return false;
    const Allocation* allocation = allocation_at(queue.pending.front().device.begin);
    return !allocation || !allocation->held;
  };
  Lock lock(mutex);
  for (;;) {
    changed.wait(lock, [&] { return queue.closed || may_run(); });
    if (queue.closed) return;
    const Work work = queue.pending.front();
    wait_for(lock, work.after);
    if (work.run && allocation_at(work.device.begin)) work.run();
    queue.pending.pop_front();
    ++queue.done;
    changed.notify_all();
  }
}

Allocation* Machine::allocation_at(uint64_t address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation& allocation = (--after)->second;
  return address < allocation.range.end() ? &allocation : nullptr;
}

bool Machine::is_in_use(Range range, Range Work::* side) const {
  for (const auto& [handle, queue] : queues) {
    for (const Work& work : queue->pending) {
      if (range.overlaps(work.*side)) return true;
    }
  }
  return false;
}

CUresult Machine::violation(const std::string& what, CUresult result) {
  violations += what + "\n";
  return result;
}

}  // namespace fake_cuda

namespace {

// Locks the machine for one statement or one block.
struct Locked {
  fake_cuda::Machine* operator->() const { return &fake_cuda::machine(); }
  fake_cuda::Lock lock{fake_cuda::machine().mutex};
};

}  // namespace

void fake_cuda_allocate(int gpu, uint64_t address, void* backing, size_t size) {
  Locked()->allocations[address] = {gpu, {address, size}, static_cast<char*>(backing)};
}

void fake_cuda_free(uint64_t address) {
  const Locked m;
  if (m->is_in_use(m->allocations.at(address).range, &fake_cuda::Work::device)) {
    m->violation("device memory was freed before the work on it had finished");
  }
  m->allocations.erase(address);
  m->changed.notify_all();
}

uintptr_t fake_cuda_producer(int gpu, int number) {
  return number == 0 ? 0 : reinterpret_cast<uintptr_t>(Locked()->producer(gpu, number).get());
}

void fake_cuda_fill(int gpu, int number, uint64_t address, int byte, size_t size) {
  const Locked m;
  const fake_cuda::Allocation& allocation = *m->allocation_at(address);
  char* const data = allocation.backing + (address - allocation.range.begin);
  m->producer(gpu, number)
      ->pending.push_back({[=] { std::memset(data, byte, size); }, {address, size}});
}

void fake_cuda_synchronize(int gpu) {
  Locked m;
  for (const auto& [handle, queue] : decltype(m->queues)(m->queues)) {
    if (queue->gpu == gpu) m->wait_for(m.lock, {queue, queue->queued()});
  }
}

void fake_cuda_hold(uint64_t address) { Locked()->allocation_at(address)->held = true; }

void fake_cuda_release() {
  const Locked m;
  for (auto& [address, allocation] : m->allocations) allocation.held = false;
  m->changed.notify_all();
}

void fake_cuda_fail(const char* function, int calls_before, int result) {
  const Locked m;
  m->failing = function;
  m->calls_before_failure = calls_before;
  m->failure = static_cast<CUresult>(result);
}

void fake_cuda_ignore(const char* function) { Locked()->ignored = function; }

int64_t fake_cuda_count(const char* name) {
  const Locked m;
  return std::string(name) == "live registrations" ? m->registrations.size() : m->counts[name];
}

const char* fake_cuda_violations() {
  thread_local std::string copy;
  return (copy = Locked()->violations).c_str();
}

void fake_cuda_reset() {
  const Locked m;
  m->counts = {{"live handles", m->counts["live handles"]}};
  m->violations = m->ignored = m->failing = "";
  m->poisoned = false;
}
