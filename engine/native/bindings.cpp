// The Python face of the copy engine; src/tierctl/_native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <system_error>

#include "arena.h"
#include "copier.h"
#include "crc32c.h"
#include "cuda_device.h"
#include "planes.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tierctl;

namespace {

// Lets other Python threads run, if `worthwhile`: getting the GIL back can take milliseconds.
class GilReleased {
 public:
  explicit GilReleased(bool worthwhile = true)
      : state_(worthwhile ? PyEval_SaveThread() : nullptr) {}
  ~GilReleased() {
    try {
      if (state_) PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is exiting, and ends a daemon thread by unwinding its stack. Through a destructor
      // that would abort the process, so the thread sleeps until the end instead.
      for (;;) pause();
    }
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* const state_;
};

using WithoutGil = nb::call_guard<GilReleased>;

// Holds an object's bytes in place, through the buffer protocol.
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

// Segments that keep the owner of their memory alive.
struct BoundSegments : Segments {
  BoundSegments(nb::handle table, Devices devices, nb::object owner)
      : Segments(rows_of(table), std::move(devices)), owner(std::move(owner)) {}

  static std::vector<Segment> rows_of(nb::handle table) {
    const Bytes bytes(table);
    if (bytes.size() % sizeof(Segment) != 0) throw nb::value_error("a row has four 64-bit numbers");
    std::vector<Segment> rows(bytes.size() / sizeof(Segment));
    if (!rows.empty()) std::memcpy(rows.data(), bytes.data(), bytes.size());
    return rows;
  }

  nb::object owner;
};

// A gather together with the Python objects whose memory it uses, which so outlive its threads.
class BoundJob {
 public:
  BoundJob(const BoundSegments& segments, nb::handle into, uint64_t offset, bool checksum,
           unsigned threads)
      : segments_(nb::find(segments)), into_(std::make_unique<Bytes>(into, PyBUF_WRITABLE)) {
    const Window window{into_->data(), offset, into_->size()};
    const GilReleased released(threads == 0);
    job_ = std::make_unique<Job>(JobSpec{Direction::kGather, &segments, window, checksum, threads});
  }

  // A stuck GPU must not hang whoever drops the job. It may yet write, so all its memory is leaked.
  ~BoundJob() {
    constexpr double kPatience = 5.0;
    const GilReleased released(!job_->has_ended());
    if (job_->cancel(kPatience)) return;
    (void)job_.release();
    (void)into_.release();
    (void)segments_.release();
  }

  Job& job() { return *job_; }

 private:
  nb::object segments_;
  std::unique_ptr<Bytes> into_;
  std::unique_ptr<Job> job_;
};

void scatter(const BoundSegments& segments, nb::handle data, uint64_t offset) {
  const Bytes bytes(data);
  const GilReleased released;
  Job({Direction::kScatter, &segments, {bytes.data(), offset, bytes.size()}, false, 0}).wait(0);
}

std::vector<uint32_t> chunk_checksums(nb::handle data) {
  const Bytes bytes(data);
  const GilReleased released(bytes.size() >= kChunk);
  const Kernel& kernel = kernels().front();
  std::vector<uint32_t> sums;
  for (size_t at = 0; at < bytes.size(); at += kChunk) {
    sums.push_back(kernel.sum(0, bytes.data() + at, std::min(kChunk, bytes.size() - at)));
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
  m.def("chunk_checksums", chunk_checksums);
  m.def("guess_width", [](nb::handle data) {
    const Bytes bytes(data);
    return guess_width(bytes.data(), bytes.size());
  });
  m.def("split_planes", rearrange<split_planes>);
  m.def("join_planes", rearrange<join_planes>);
  m.def("advise_huge_pages", [](uintptr_t address, size_t size) {
    advise_huge_pages(reinterpret_cast<void*>(address), size);
  });

  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>(), WithoutGil())
      .def("follow", &Device::follow, WithoutGil());

  nb::class_<Arena>(m, "Arena", nb::type_slots(buffer_slots<Arena, false>))
      .def(nb::init<size_t>())
      .def(nb::init<int, size_t>())
      .def("resize", &Arena::resize, WithoutGil())
      .def(
          "pin", [](Arena& self, const Device& device) { self.pin(device.context()); },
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
      .def_prop_ro("checksums", [](BoundJob& self) { return self.job().checksums(); });

  nb::class_<BoundSegments>(m, "Segments")
      .def(nb::init<nb::handle, Segments::Devices, nb::object>(), "table"_a, "devices"_a,
           "owner"_a.none())
      .def(
          "gather",
          [](BoundSegments& self, nb::handle into, uint64_t offset, bool checksum,
             unsigned threads) { return new BoundJob(self, into, offset, checksum, threads); },
          "into"_a, "offset"_a, nb::kw_only(), "checksum"_a, "threads"_a)
      .def("scatter", scatter, "data"_a, "offset"_a);
}
