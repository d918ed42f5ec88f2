#include "fwdgrad/core/archive.h"

#include <torch/serialize/archive.h>

#include <vector>

namespace fwdgrad::detail {
namespace {

constexpr int64_t kFormatVersion = 1;

}  // namespace

void ArchiveHeader::write(torch::serialize::OutputArchive& archive) const {
  archive.write("fwdgrad_format", c10::IValue(kFormatVersion));
  archive.write("fwdgrad_class", c10::IValue(std::string(name)));
  archive.write("fwdgrad_shapes", c10::IValue(shapes));
}

void ArchiveHeader::check(torch::serialize::InputArchive& archive) const {
  c10::IValue value;
  TORCH_CHECK_VALUE(archive.try_read("fwdgrad_format", value), name,
                    ": the file was not saved by one of fwdgrad's classes.");
  TORCH_CHECK_VALUE(value.toInt() <= kFormatVersion, name, ": the file has format ", value.toInt(),
                    ", but this fwdgrad reads up to ", kFormatVersion, ". Upgrade fwdgrad.");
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

}  // namespace fwdgrad::detail
