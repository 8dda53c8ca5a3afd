// The Python face of the copy engine; src/tierctl/_native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <system_error>

#include "arena.h"
#include "copier.h"
#include "crc32c.h"
#include "cuda_device.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tierctl;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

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
  BoundSegments(nb::handle table, nb::object owner) : Segments(rows_of(table)), owner(owner) {}

  static std::vector<Segment> rows_of(nb::handle table) {
    const Bytes bytes(table);
    if (bytes.size() % sizeof(Segment) != 0) throw nb::value_error("a row has four 64-bit numbers");
    const auto* first = reinterpret_cast<const Segment*>(bytes.data());
    return {first, first + bytes.size() / sizeof(Segment)};
  }

  nb::object owner;
};

// A job together with the Python objects whose memory it uses, which so outlive its threads.
struct BoundJob {
  BoundJob(Direction direction, const BoundSegments& segments, nb::handle buffer, uint64_t offset,
           bool checksum, unsigned threads, std::shared_ptr<Device> device)
      : held(nb::find(segments)),
        window(buffer, direction == Direction::kGather ? PyBUF_WRITABLE : PyBUF_SIMPLE) {
    const JobSpec spec{direction, &segments, {window.data(), offset, window.size()},
                       checksum,  threads,   std::move(device)};
    std::optional<nb::gil_scoped_release> release;
    if (threads == 0) release.emplace();
    job.emplace(spec);
  }

  nb::object held;
  Bytes window;
  std::optional<Job> job;
};

std::vector<uint32_t> chunk_checksums(nb::handle data) {
  const Bytes bytes(data);
  const nb::gil_scoped_release release;
  std::vector<uint32_t> sums;
  for (size_t at = 0; at < bytes.size(); at += kChunk) {
    sums.push_back(
        kernels().front().sum(0, bytes.data() + at, std::min(kChunk, bytes.size() - at)));
  }
  return sums;
}

uint32_t crc32c(nb::handle data, uint32_t crc) {
  const Bytes bytes(data);
  std::optional<nb::gil_scoped_release> release;
  if (bytes.size() >= kChunk) release.emplace();
  return kernels().front().sum(crc, bytes.data(), bytes.size());
}

int arena_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Arena& arena = *nb::inst_ptr<Arena>(self);
  return PyBuffer_FillInfo(view, self, arena.data(), arena.size(), /*readonly=*/0, flags);
}

PyType_Slot arena_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(arena_buffer)},
                             {0, nullptr}};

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
  m.def("advise_huge_pages", [](uintptr_t address, size_t size) {
    advise_huge_pages(reinterpret_cast<void*>(address), size);
  });

  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>(), WithoutGil())
      .def("follow", &Device::follow, WithoutGil());

  nb::class_<Arena>(m, "Arena", nb::type_slots(arena_slots))
      .def(nb::init<size_t>())
      .def(nb::init<int, size_t>())
      .def("resize", &Arena::resize, WithoutGil())
      .def("pin", &Arena::pin, WithoutGil())
      .def_prop_ro("size", &Arena::size)
      .def_prop_ro("limit", &Arena::limit);

  nb::class_<BoundJob>(m, "Job")
      .def(
          "wait", [](BoundJob& self, double seconds) { return self.job->wait(seconds); },
          WithoutGil())
      .def_prop_ro("bytes_done", [](BoundJob& self) { return self.job->bytes_done(); })
      .def_prop_ro("checksums", [](BoundJob& self) { return self.job->checksums(); });

  nb::class_<BoundSegments>(m, "Segments")
      .def(nb::init<nb::handle, nb::object>(), "table"_a, "owner"_a)
      .def(
          "gather",
          [](BoundSegments& self, nb::handle into, uint64_t offset, bool checksum, unsigned threads,
             std::shared_ptr<Device> device) {
            return new BoundJob(Direction::kGather, self, into, offset, checksum, threads, device);
          },
          "into"_a, "offset"_a, "checksum"_a, "threads"_a, "device"_a.none())
      .def(
          "scatter",
          [](BoundSegments& self, nb::handle data, uint64_t offset,
             std::shared_ptr<Device> device) {
            BoundJob(Direction::kScatter, self, data, offset, false, 0, device).job->wait(0);
          },
          "data"_a, "offset"_a, "device"_a.none());
}
