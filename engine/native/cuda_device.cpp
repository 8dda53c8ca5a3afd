#include "cuda_device.h"

#include <algorithm>
#include <cstring>

namespace tierctl {
namespace {

// A call to the driver takes about as long as sending this many bytes on the bus. So smaller pieces
// are worth joining, and a gap up to this size is worth copying to save a call.
constexpr size_t kSmall = size_t{64} << 10;
constexpr size_t kBounceSize = size_t{2} << 20, kBounceCount = 8;

}  // namespace

Device::Device(const std::string& library, int ordinal)
    : context_(std::make_shared<Context>(library, ordinal)),
      stream_(*context_),
      bounce_memory_(kBounceCount * kBounceSize) {
  bounce_memory_.pin(context_);
  for (size_t i = 0; i < kBounceCount; ++i) {
    idle_bounces_.push_back(bounce_memory_.data() + i * kBounceSize);
  }
}

std::byte* Device::borrow_bounce() {
  const std::lock_guard lock(mutex_);
  if (idle_bounces_.empty()) return nullptr;
  std::byte* bounce = idle_bounces_.back();
  idle_bounces_.pop_back();
  return bounce;
}

void Device::return_bounce(std::byte* bounce) {
  const std::lock_guard lock(mutex_);
  idle_bounces_.push_back(bounce);
}

Transfer::~Transfer() {
  if (!finished_) device_.stream_.drain();
  if (bounce_) device_.return_bounce(bounce_);
}

void Transfer::start(Direction direction, std::vector<Segment> pieces) {
  if (direction == Direction::kGather) {
    gather(std::move(pieces));
  } else {
    scatter(pieces);
  }
  done_.emplace(*device_.context_, device_.stream_.handle());
}

void Transfer::finish() {
  done_->wait();
  finished_ = true;
  unpack_bounce();
}

// torch's allocator packs small tensors side by side. Each such run is copied at once, gaps
// included, and is split on the host.
void Transfer::gather(std::vector<Segment> pieces) {
  std::sort(pieces.begin(), pieces.end(), [](auto& a, auto& b) { return a.address < b.address; });
  const Segment* const all_end = pieces.data() + pieces.size();
  for (const Segment *first = pieces.data(), *last = first; first != all_end; first = last) {
    uint64_t end = first->address + first->size;
    const auto is_near = [&] {
      return last != all_end && last->size < kSmall && last->address <= end + kSmall;
    };
    ++last;
    if (first->size < kSmall && is_near()) {
      const uint64_t limit =
          std::min(device_.context_->allocation_end(first->address), first->address + kBounceSize);
      for (; is_near() && last->address + last->size <= limit; ++last) {
        end = std::max(end, last->address + last->size);
      }
    }
    gather_together(first, last, end - first->address);
  }
}

void Transfer::gather_together(const Segment* first, const Segment* last, uint64_t size) {
  Stream& stream = device_.stream_;
  const bool several = last - first > 1;
  if (several && !bounce_) bounce_ = device_.borrow_bounce();
  if (!several || !bounce_) {
    for (auto* s = first; s != last; ++s) {
      stream.copy_to_host(window_.at(s->offset), s->address, s->size);
    }
    return;
  }
  if (bounce_used_ + size > kBounceSize) {
    Event(*device_.context_, stream.handle()).wait();
    unpack_bounce();
  }
  std::byte* const destination = bounce_ + bounce_used_;
  stream.copy_to_host(destination, first->address, size);
  bounce_used_ += size;
  for (auto* s = first; s != last; ++s) {
    const auto address = reinterpret_cast<uint64_t>(destination + (s->address - first->address));
    bounced_.push_back({address, s->offset, s->size, kHost});
  }
}

void Transfer::unpack_bounce() {
  for (const Segment& s : bounced_) std::memcpy(window_.at(s.offset), s.host(), s.size);
  bounced_.clear();
  bounce_used_ = 0;
}

// The gaps belong to other tensors, so a scatter joins only adjacent pieces.
void Transfer::scatter(const std::vector<Segment>& pieces) {
  for (auto next = pieces.begin(); next != pieces.end();) {
    Segment run = *next++;
    const auto touches = [&] {
      return next != pieces.end() && next->offset == run.end() &&
             next->address == run.address + run.size;
    };
    const uint64_t limit = touches() ? device_.context_->allocation_end(run.address) : 0;
    while (touches() && next->address + next->size <= limit) run.size += next++->size;
    device_.stream_.copy_to_device(run.address, window_.at(run.offset), run.size);
  }
}

}  // namespace tierctl
