// Host memory that is allocated in advance, and read-only mappings of files.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>

#include "numa.h"

namespace tierctl {

class Context;

// Page-aligned host memory whose pages all exist, so that filling it neither faults nor fails.
// Forked children do not inherit the mapping, and must not use the object. Failed system calls
// throw std::system_error.
class Arena {
 public:
  // Allocates private memory.
  explicit Arena(size_t size);
  // Maps a tmpfs file, and reserves addresses for it to grow to `limit`. Call `resize` before use.
  // The caller must keep `fd` open until its last call of `resize`.
  Arena(int fd, size_t limit);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Makes the file exactly `size` bytes long, and reserves and maps its pages.
  void resize(size_t size);
  // Prefers this NUMA node for the pages, from now on. Call it before `resize` and `pin`: moving a
  // page is slower than allocating it, and a pinned page cannot move.
  void place(int numa_node);
  // Registers all unregistered blocks with CUDA. A resize unregisters only the blocks at the end.
  void pin(const std::shared_ptr<const Context>& context);
  // Registers one more block. Returns false if there was none left.
  bool pin_block(const std::shared_ptr<const Context>& context);
  // Unpins and unmaps the memory, as the destructor does. For a large arena this takes seconds.
  void release() noexcept;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  size_t limit() const { return limit_; }

  // A copy to or from a device must not cross a multiple of this.
  static constexpr size_t kPinBlock = size_t{256} << 20;

 private:
  void unpin_from(size_t block);

  const pid_t owner_;
  const int fd_;
  const size_t limit_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  int numa_node_ = kNoNumaNode;
  std::shared_ptr<const Context> context_;
  size_t pinned_blocks_ = 0;
};

// A read-only mapping of a whole, non-empty file. It keeps the file open and its locks held, and
// shares the huge pages of the Arena that filled the file. Forked children do not inherit it.
class FileView {
 public:
  explicit FileView(int fd);
  ~FileView();
  FileView(const FileView&) = delete;
  FileView& operator=(const FileView&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  const pid_t owner_;
  const size_t size_;
  std::byte* const data_;
};

// Asks the kernel to use huge pages for memory that is about to be written for the first time.
void advise_huge_pages(void* address, size_t size);

}  // namespace tierctl
