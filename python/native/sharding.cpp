// Sharding over a transport that is written in Python.
#include <ATen/ops/from_blob.h>

#include "fwdgrad/distributed/communicator.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/record.h"

namespace fwdgrad::python {
namespace {

/// Python is given copies, because it may keep a tensor for longer than a span lasts.
///
/// It does not call `leave`, which would wait for the other ranks whenever Python freed it.
/// torch.distributed itself tells a rank that a peer has gone.
class PythonCommunicator : public Communicator, public py::trampoline_self_life_support {
 public:
  PythonCommunicator(int64_t rank, int64_t size) : Communicator(rank, size) {}

 protected:
  void all_gather(std::span<const char> own, std::span<char> all) override {
    std::vector<char> copy(own.begin(), own.end());
    exchange("all_gather", view_of(std::span(copy), at::kByte), view_of(all, at::kByte));
  }
  void copy_from_first(std::span<char> bytes) override {
    exchange("copy_from_first", view_of(bytes, at::kByte), view_of(bytes, at::kByte));
  }
  void all_reduce(std::span<float> values) override {
    exchange("all_reduce", view_of(values, at::kFloat), view_of(values, at::kFloat));
  }
  void all_reduce(std::span<double> values) override {
    exchange("all_reduce", view_of(values, at::kDouble), view_of(values, at::kDouble));
  }

 private:
  template <typename Value>
  static at::Tensor view_of(std::span<Value> values, at::ScalarType dtype) {
    return at::from_blob(values.data(), {std::ssize(values)}, dtype);
  }

  void exchange(const char* method, const at::Tensor& given, const at::Tensor& result) const {
    if (given.numel() == 0) {
      return;
    }
    const auto answer =
        Overrides<Communicator>(this).required<at::Tensor>(method, "a tensor", given.clone());
    TORCH_CHECK_VALUE(answer.sizes() == result.sizes() && answer.dtype() == result.dtype(),
                      "fwdgrad::Communicator::", method, " must return ", result.numel(),
                      " values of the dtype that it was given, but returned the shape ",
                      answer.sizes(), " and the dtype ", answer.dtype(), ".");
    result.copy_(answer);
  }
};

}  // namespace

void bind_sharding(py::module_& module) {
  py::class_<Communicator, PythonCommunicator, py::smart_holder>(
      module, "Communicator",
      "One process's end of a group. torch_world returns one.\n\n"
      "For another transport, define three methods that each take a flat CPU tensor, of the same\n"
      "size on every rank, and return one. all_gather joins every rank's in order, "
      "copy_from_first\n"
      "returns rank 0's, and all_reduce returns their sum, with the same bits on all.")
      .def(py::init_alias<int64_t, int64_t>(), py::arg("rank"), py::arg("size"))
      .def_property_readonly("rank", &Communicator::rank, "This process's number, from 0.")
      .def_property_readonly("size", &Communicator::size, "The number of processes.")
      .def("__repr__", [](const Communicator& self) {
        return c10::str("<Communicator, rank ", self.rank(), " of ", self.size(), ">");
      });
  record<Sharding>(
      module, "Sharding",
      "Shares a population among processes. Every rank makes the same calls, with the same\n"
      "options, weights, batch and thread count, and all then get the same bits.",
      {field("communicator", &Sharding::communicator,
             "It is a Communicator, such as torch_world(), or None for one process."),
       field("exchange", &Sharding::exchange,
             "Ranks send their 'sums' of directions, or only the 'slopes'.")});
}

}  // namespace fwdgrad::python
