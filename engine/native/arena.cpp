#include "arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "cuda_context.h"

namespace tierctl {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
// Reserving goes in steps, since each holds the lock that other threads need to map memory.
constexpr size_t kStep = size_t{4} << 20;

size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }
size_t page_floor(size_t size) { return size / page_size() * page_size(); }
size_t page_ceil(size_t size) { return page_floor(size + page_size() - 1); }

[[noreturn]] void fail(const char* call) {
  throw std::system_error(errno, std::generic_category(), call);
}

size_t size_of_file(int fd) {
  struct stat status;
  if (fstat(fd, &status) != 0) fail("fstat");
  return static_cast<size_t>(status.st_size);
}

void populate(std::byte* data, size_t size) {
  if (madvise(data, size, kPopulateWrite) == 0) return;
  if (errno != EINVAL) fail("madvise");
  // Linux before 5.14. Reading changes no byte, and tmpfs maps a page that is read as writable.
  for (size_t i = 0; i < size; i += page_size()) (void)*reinterpret_cast<volatile char*>(data + i);
}

}  // namespace

Arena::Arena(size_t size) : owner_(getpid()), fd_(-1), limit_(size), size_(size) {
  map(MAP_PRIVATE | MAP_ANONYMOUS);
  advise_huge_pages(data_, size);
}

Arena::Arena(int fd, size_t limit) : owner_(getpid()), fd_(fd), limit_(limit) { map(MAP_SHARED); }

Arena::~Arena() {
  if (getpid() != owner_) return;  // In a forked child, these addresses may be something else's.
  unpin_from(0);
  munmap(data_, limit_);
}

void Arena::map(int flags) {
  void* mapped = mmap(nullptr, limit_, PROT_READ | PROT_WRITE, flags, fd_, 0);
  if (mapped == MAP_FAILED) fail("mmap");
  data_ = static_cast<std::byte*>(mapped);
  madvise(data_, limit_, MADV_DONTFORK);
  madvise(data_, limit_, MADV_DONTDUMP);
}

void Arena::resize(size_t size) {
  if (fd_ < 0 || size > limit_) throw std::invalid_argument("the arena cannot have that size");
  // If someone has cut the file short, the pages beyond are neither reserved nor the pinned ones.
  const size_t kept = std::min({size, size_, size_of_file(fd_)});
  if (page_ceil(kept) != page_ceil(std::max(size, size_))) unpin_from(kept / kPinBlock);
  size_ = kept;
  // Only fallocate reserves: touching a page that a full tmpfs cannot supply raises SIGBUS.
  for (size_t at = page_floor(size_); size_ < size && at < size; at += kStep) {
    const size_t length = std::min(kStep, size - at);
    while (fallocate(fd_, 0, static_cast<off_t>(at), static_cast<off_t>(length)) != 0) {
      if (errno != EINTR) fail("fallocate");
    }
    populate(data_ + at, length);
  }
  if (ftruncate(fd_, static_cast<off_t>(size)) != 0) fail("ftruncate");
  size_ = size;
}

void Arena::pin(const std::shared_ptr<const Context>& context) {
  if (!context_) context_ = context;  // Registrations are portable, so one GPU's serves all.
  for (size_t at = pinned_blocks_ * kPinBlock; at < size_; at += kPinBlock, ++pinned_blocks_) {
    context_->pin(data_ + at, std::min(kPinBlock, page_ceil(size_) - at));
  }
}

void Arena::unpin_from(size_t block) {
  while (pinned_blocks_ > block) context_->unpin(data_ + --pinned_blocks_ * kPinBlock);
}

void advise_huge_pages(void* address, size_t size) {
  const size_t start = reinterpret_cast<size_t>(address);
  const size_t first = page_ceil(start), last = page_floor(start + size);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

}  // namespace tierctl
