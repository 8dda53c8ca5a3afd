#include "arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "cuda_context.h"

namespace tierctl {
namespace {

// MADV_POPULATE_WRITE and MADV_COLLAPSE, which older headers lack.
constexpr int kPopulateWrite = 23, kCollapse = 25;
// Memory is reserved one huge page at a time, since reserving holds a lock that other threads need
// to map memory.
constexpr size_t kHugePage = size_t{2} << 20;
// Stop asking for huge pages after this many refusals: each may cost a search of all memory.
constexpr int kRefusalsInARow = 8;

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
  // Linux before 5.14 lacks that advice. Read each page instead, which changes no byte: tmpfs maps
  // a page that is read as writable.
  for (size_t i = 0; i < size; i += page_size()) (void)*reinterpret_cast<volatile char*>(data + i);
}

// Reserves pages with fallocate. On a full tmpfs, touching an unreserved page would raise SIGBUS.
void reserve(int fd, std::byte* file, size_t at, size_t length) {
  while (fallocate(fd, 0, static_cast<off_t>(at), static_cast<off_t>(length)) != 0) {
    if (errno != EINTR) fail("fallocate");
  }
  populate(file + at, length);
}

// Requests a huge page, which makes reserving, mapping and direct I/O several times cheaper. Most
// systems disable them for tmpfs, but Linux 6.1+ can collapse a range that has one small page.
bool make_huge_page(int fd, std::byte* file, size_t at) {
  reserve(fd, file, at + kHugePage - page_size(), page_size());
  return madvise(file + at, kHugePage, kCollapse) == 0;
}

// Maps memory that forked children do not inherit. To align it to a huge page, this maps a wider
// range and unmaps the excess.
std::byte* map(size_t size, int protection, int flags, int fd) {
  const size_t length = page_ceil(size);
  void* wide = mmap(nullptr, length + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (wide == MAP_FAILED) fail("mmap");
  const size_t lead = -reinterpret_cast<size_t>(wide) % kHugePage;
  std::byte* data = static_cast<std::byte*>(wide) + lead;
  if (mmap(data, size, protection, flags | MAP_FIXED, fd, 0) == MAP_FAILED) {
    const int cause = errno;
    munmap(wide, length + kHugePage);
    errno = cause;
    fail("mmap");
  }
  if (lead > 0) munmap(wide, lead);
  munmap(data + length, kHugePage - lead);
  madvise(data, size, MADV_DONTFORK);
  madvise(data, size, MADV_DONTDUMP);
  return data;
}

}  // namespace

Arena::Arena(size_t size) : owner_(getpid()), fd_(-1), limit_(size), size_(size) {
  data_ = map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  advise_huge_pages(data_, size);
}

Arena::Arena(int fd, size_t limit) : owner_(getpid()), fd_(fd), limit_(limit) {
  data_ = map(limit, PROT_READ | PROT_WRITE, MAP_SHARED, fd);
}

Arena::~Arena() { release(); }

void Arena::release() noexcept {
  // A forked child may have mapped something else at these addresses.
  if (!data_ || getpid() != owner_) return;
  unpin_from(0);
  context_.reset();
  munmap(std::exchange(data_, nullptr), limit_);
  size_ = 0;
}

void Arena::resize(size_t size) {
  if (fd_ < 0 || size > limit_) throw std::invalid_argument("the arena cannot have that size");
  // If another process truncated the file, the pages past its end are no longer reserved or pinned.
  const size_t kept = std::min({size, size_, size_of_file(fd_)});
  if (page_ceil(kept) != page_ceil(std::max(size, size_))) unpin_from(kept / kPinBlock);
  size_ = kept;
  int refusals = 0;
  for (size_t at = page_floor(size_), length; size_ < size && at < size; at += length) {
    length = std::min(kHugePage - at % kHugePage, size - at);
    if (length == kHugePage && refusals < kRefusalsInARow) {
      refusals = make_huge_page(fd_, data_, at) ? 0 : refusals + 1;
    }
    reserve(fd_, data_, at, length);
  }
  if (ftruncate(fd_, static_cast<off_t>(size)) != 0) fail("ftruncate");
  // Pages that the file already had can only be moved now that they are mapped.
  if (kept == 0) prefer_numa_node(data_, limit_, numa_node_);
  size_ = size;
}

void Arena::place(int numa_node) {
  if (std::exchange(numa_node_, numa_node) != numa_node) prefer_numa_node(data_, limit_, numa_node);
}

void Arena::pin(const std::shared_ptr<const Context>& context) {
  while (pin_block(context)) {
  }
}

bool Arena::pin_block(const std::shared_ptr<const Context>& context) {
  const size_t at = pinned_blocks_ * kPinBlock;
  if (at >= size_) return false;
  if (!context_) context_ = context;  // Registrations are portable, so any GPU's context works.
  context_->pin(data_ + at, std::min(kPinBlock, page_ceil(size_) - at));
  ++pinned_blocks_;
  return true;
}

void Arena::unpin_from(size_t block) {
  while (pinned_blocks_ > block) context_->unpin(data_ + --pinned_blocks_ * kPinBlock);
}

FileView::FileView(int fd)
    : owner_(getpid()), size_(size_of_file(fd)), data_(map(size_, PROT_READ, MAP_SHARED, fd)) {}

FileView::~FileView() {
  if (getpid() == owner_) munmap(data_, size_);
}

void advise_huge_pages(void* address, size_t size) {
  const size_t start = reinterpret_cast<size_t>(address);
  const size_t first = page_ceil(start), last = page_floor(start + size);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

}  // namespace tierctl
