#include "fwdgrad/runtime/archive.h"

#include <torch/serialize/archive.h>

namespace fwdgrad {
namespace {

constexpr int64_t kNewestFormat = 2;

std::string state_key(size_t index) { return "state" + std::to_string(index); }

}  // namespace

void ArchiveHeader::write(torch::serialize::OutputArchive& archive, int64_t format) const {
  archive.write("fwdgrad_format", c10::IValue(format));
  archive.write("fwdgrad_class", c10::IValue(std::string(name)));
  archive.write("fwdgrad_shapes", c10::IValue(shapes));
}

void ArchiveHeader::check(torch::serialize::InputArchive& archive) const {
  c10::IValue value;
  TORCH_CHECK_VALUE(archive.try_read("fwdgrad_format", value), name,
                    ": the file was not saved by one of fwdgrad's classes.");
  TORCH_CHECK_VALUE(value.toInt() <= kNewestFormat, name, ": the file has format ", value.toInt(),
                    ", but this fwdgrad reads up to ", kNewestFormat, ". Upgrade fwdgrad.");
  archive.read("fwdgrad_class", value);
  TORCH_CHECK_VALUE(value.toStringRef() == name, name, ": the file was saved by ",
                    value.toStringRef(), ".");
  archive.read("fwdgrad_shapes", value);
  TORCH_CHECK_VALUE(value.toStringRef() == shapes, name, ": the file is for parameters of shapes ",
                    value.toStringRef(), ", but these have ", shapes, ".");
}

std::string describe_shapes(at::TensorList tensors) {
  std::vector<std::string> shapes;
  for (const auto& tensor : tensors) {
    shapes.push_back("[" + c10::Join(", ", tensor.sizes()) + "]");
  }
  return "{" + c10::Join(" ", shapes) + "}";
}

void write_state(torch::serialize::OutputArchive& archive, at::TensorList tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) {
      archive.write(state_key(i), tensors[i], /*is_buffer=*/true);
    }
  }
}

std::vector<at::Tensor> read_state(torch::serialize::InputArchive& archive, size_t count) {
  std::vector<at::Tensor> tensors(count);
  for (size_t i = 0; i < count; ++i) {
    archive.try_read(state_key(i), tensors[i], /*is_buffer=*/true);
  }
  return tensors;
}

void write_tensors(torch::serialize::OutputArchive& archive, const char* key,
                   at::TensorList tensors) {
  torch::serialize::OutputArchive nested(archive.compilation_unit());
  nested.write("tensors", c10::IValue(std::ssize(tensors)));
  write_state(nested, tensors);
  archive.write(key, nested);
}

std::vector<at::Tensor> read_tensors(torch::serialize::InputArchive& archive, const char* key) {
  torch::serialize::InputArchive nested;
  archive.read(key, nested);
  c10::IValue count;
  nested.read("tensors", count);
  return read_state(nested, count.toInt());
}

}  // namespace fwdgrad
