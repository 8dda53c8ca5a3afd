// The Python bindings of the copy engine. src/tierctl/_native.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <system_error>

#include "arena.h"
#include "copier.h"
#include "crc32c.h"
#include "cuda_device.h"
#include "numa.h"
#include "owners.h"
#include "planes.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tierctl;

namespace {

// Releases the GIL for its lifetime, but only if `worthwhile`: retaking it can take milliseconds.
class GilReleased {
 public:
  explicit GilReleased(bool worthwhile = true)
      : state_(worthwhile ? PyEval_SaveThread() : nullptr) {}
  ~GilReleased() {
    try {
      if (state_) PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is exiting, and ends a daemon thread by unwinding its stack. Unwinding through a
      // destructor would abort the process, so the thread sleeps until the process ends instead.
      for (;;) pause();
    }
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* const state_;
};

using WithoutGil = nb::call_guard<GilReleased>;

// Gives access to an object's bytes through the buffer protocol, and keeps them from moving.
class Bytes {
 public:
  explicit Bytes(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  ~Bytes() { PyBuffer_Release(&view_); }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;

  std::byte* data() const { return static_cast<std::byte*>(view_.buf); }
  size_t size() const { return static_cast<size_t>(view_.len); }

 private:
  Py_buffer view_;
};

// An Arena that releases the GIL while it is destroyed, since unpinning and unmapping take seconds.
struct BoundArena : Arena {
  using Arena::Arena;
  ~BoundArena() {
    const GilReleased released(limit() >= kChunk);
    release();
  }
};

// Copies the rows out of a buffer. None gives no rows.
template <typename Row>
std::vector<Row> rows_of(nb::handle table, const char* message) {
  if (table.is_none()) return {};
  const Bytes bytes(table);
  if (bytes.size() % sizeof(Row) != 0) throw nb::value_error(message);
  std::vector<Row> rows(bytes.size() / sizeof(Row));
  std::copy_n(bytes.data(), bytes.size(), reinterpret_cast<std::byte*>(rows.data()));
  return rows;
}

nb::bytes bytes_of(const std::vector<uint64_t>& numbers) {
  return nb::bytes(numbers.data(), numbers.size() * sizeof(uint64_t));
}

// Segments that keep the owner of their memory alive.
struct BoundSegments : Segments {
  BoundSegments(nb::handle table, Devices devices, nb::object owner, nb::handle checks)
      : Segments(rows_of<Segment>(table, "a row has four 64-bit numbers"), std::move(devices),
                 rows_of<Checks>(checks, "a row of checks has four 16-bit numbers")),
        owner(std::move(owner)) {}

  nb::object owner;
};

// A job, with references that keep its Python objects' memory alive until its threads end.
class BoundJob {
 public:
  BoundJob(Direction direction, const BoundSegments& segments, nb::handle buffer, uint64_t offset,
           bool checksum, unsigned threads, const BoundSegments* unstaged,
           std::vector<uint32_t> expected = {})
      : segments_(nb::make_tuple(nb::find(segments), unstaged ? nb::find(*unstaged) : nb::none())),
        buffer_(std::make_unique<Bytes>(
            buffer, direction == Direction::kGather ? PyBUF_WRITABLE : PyBUF_SIMPLE)) {
    const Window window{buffer_->data(), offset, buffer_->size()};
    const GilReleased released(threads == 0);
    job_ = std::make_unique<Job>(
        JobSpec{direction, &segments, window, checksum, threads, unstaged, std::move(expected)});
  }

  // Cancels the job. A stuck GPU must not block the caller, but may still write later, so after a
  // timeout all of the job's memory is leaked.
  ~BoundJob() {
    constexpr double kCancelTimeout = 5.0;
    const GilReleased released(!job_->has_ended());
    if (job_->cancel(kCancelTimeout)) return;
    (void)job_.release();
    (void)buffer_.release();
    (void)segments_.release();
  }

  Job& job() { return *job_; }

 private:
  nb::object segments_;
  std::unique_ptr<Bytes> buffer_;
  std::unique_ptr<Job> job_;
};

std::vector<uint32_t> chunk_checksums(nb::handle data, nb::handle into) {
  const Bytes bytes(data);
  std::optional<Bytes> copy;
  if (!into.is_none() && copy.emplace(into, PyBUF_WRITABLE).size() != bytes.size()) {
    throw nb::value_error("the buffers differ in size");
  }
  const GilReleased released(bytes.size() >= kChunk);
  const Kernel& kernel = kernels().front();
  std::vector<uint32_t> sums;
  for (size_t at = 0; at < bytes.size(); at += kChunk) {
    const std::byte* const chunk = bytes.data() + at;
    const size_t size = std::min(kChunk, bytes.size() - at);
    sums.push_back(copy ? kernel.copy(0, copy->data() + at, chunk, size)
                        : kernel.sum(0, chunk, size));
  }
  return sums;
}

uint32_t crc32c(nb::handle data, uint32_t crc) {
  const Bytes bytes(data);
  const GilReleased released(bytes.size() >= kChunk);
  return kernels().front().sum(crc, bytes.data(), bytes.size());
}

template <auto kRearrange>
void rearrange(nb::handle from, nb::handle into, size_t width) {
  const Bytes source(from), target(into, PyBUF_WRITABLE);
  if (source.size() != target.size()) throw nb::value_error("the buffers differ in size");
  const GilReleased released;
  kRearrange(source.data(), target.data(), source.size(), width);
}

template <typename Memory, bool kReadOnly>
int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Memory& memory = *nb::inst_ptr<Memory>(self);
  return PyBuffer_FillInfo(view, self, memory.data(), memory.size(), kReadOnly, flags);
}

template <typename Memory, bool kReadOnly>
PyType_Slot buffer_slots[] = {
    {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer<Memory, kReadOnly>)}, {0, nullptr}};

void raise_os_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Daemon threads may still hold buffers when Python exits.
  nb::register_exception_translator(raise_os_error);
  nb::exception<CudaError>(m, "CudaError", PyExc_RuntimeError);

  m.attr("CHUNK") = kChunk;
  m.attr("KERNEL") = kernels().front().name;
  m.def("crc32c", crc32c, "data"_a, "crc"_a = 0);
  m.def("crc32c_combine", crc32c_combine);
  m.def("chunk_checksums", chunk_checksums, "data"_a, "into"_a = nb::none());
  m.def("guess_width", [](nb::handle data) {
    const Bytes bytes(data);
    return guess_width(bytes.data(), bytes.size());
  });
  m.def("split_planes", rearrange<split_planes>);
  m.def("join_planes", rearrange<join_planes>);
  m.def("advise_huge_pages", [](uintptr_t address, size_t size) {
    advise_huge_pages(reinterpret_cast<void*>(address), size);
  });
  m.def("is_own_path", [](nb::handle path) {
    const Bytes bytes(path);
    const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    const GilReleased released;
    return is_own_path(text);
  });
  m.def("numa_node_of", [](nb::handle data) { return numa_node_of(Bytes(data).data()); });

  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>(), WithoutGil())
      .def_prop_ro("pci_address", [](const Device& self) { return self.context()->pci_address(); })
      .def_rw("local_cpus", &Device::local_cpus)
      .def("follow", &Device::follow, WithoutGil())
      .def("relax_capture_mode", [](const Device& self) { self.context()->relax_capture_mode(); });

  nb::class_<BoundArena>(m, "Arena", nb::type_slots(buffer_slots<BoundArena, false>))
      .def(nb::init<size_t>())
      .def(nb::init<int, size_t>())
      .def("resize", &Arena::resize, WithoutGil())
      .def("place", &Arena::place, WithoutGil())
      .def(
          "pin", [](BoundArena& self, const Device& device) { self.pin(device.context()); },
          WithoutGil())
      .def(
          "pin_block",
          [](BoundArena& self, const Device& device) { return self.pin_block(device.context()); },
          WithoutGil())
      .def_prop_ro("size", &Arena::size)
      .def_prop_ro("limit", &Arena::limit);

  nb::class_<FileView>(m, "FileView", nb::type_slots(buffer_slots<FileView, true>))
      .def(nb::init<int>());

  nb::class_<BoundJob>(m, "Job")
      .def("wait",
           [](BoundJob& self, double seconds) {
             const GilReleased released(!self.job().has_ended());
             return self.job().wait(seconds);
           })
      .def(
          "cancel", [](BoundJob& self, double seconds) { return self.job().cancel(seconds); },
          WithoutGil())
      .def_prop_ro("bytes_done", [](BoundJob& self) { return self.job().bytes_done(); })
      .def_prop_ro("bytes_ready", [](BoundJob& self) { return self.job().bytes_ready(); })
      .def_prop_ro("checksums", [](BoundJob& self) { return self.job().checksums(); })
      .def_prop_ro("nonfinite",
                   [](BoundJob& self) { return bytes_of(self.job().results().nonfinite()); })
      .def_prop_ro("digests",
                   [](BoundJob& self) { return bytes_of(self.job().results().digests()); })
      .def_prop_ro("unstaged_digests", [](BoundJob& self) {
        return bytes_of(self.job().unstaged_results().digests());
      });

  nb::class_<BoundSegments>(m, "Segments")
      .def(nb::init<nb::handle, Segments::Devices, nb::object, nb::handle>(), "table"_a,
           "devices"_a, "owner"_a.none(), "checks"_a = nb::none())
      .def(
          "gather",
          [](BoundSegments& self, nb::handle into, uint64_t offset, bool checksum, unsigned threads,
             const BoundSegments* unstaged) {
            return new BoundJob(Direction::kGather, self, into, offset, checksum, threads,
                                unstaged);
          },
          "into"_a, "offset"_a, nb::kw_only(), "checksum"_a, "threads"_a, "unstaged"_a = nb::none())
      .def(
          "scatter",
          [](BoundSegments& self, nb::handle data, uint64_t offset, unsigned threads,
             std::vector<uint32_t> expected) {
            return new BoundJob(Direction::kScatter, self, data, offset, false, threads, nullptr,
                                std::move(expected));
          },
          "data"_a, "offset"_a, nb::kw_only(), "threads"_a = 0,
          "expected"_a = std::vector<uint32_t>());
}
