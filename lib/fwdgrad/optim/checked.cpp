#include "fwdgrad/optim/checked.h"

#include <torch/serialize/archive.h>

#include <cmath>
#include <string>
#include <typeinfo>

namespace fwdgrad::detail {
namespace {

constexpr int64_t kFormatVersion = 1;

/// Such as "{[3, 2] [3]} {[1]}" for two groups.
std::string describe_shapes(const torch::optim::Optimizer& optimizer) {
  std::vector<std::string> groups;
  for (const auto& group : optimizer.param_groups()) {
    std::vector<std::string> shapes;
    for (const auto& parameter : group.params()) {
      shapes.push_back("[" + c10::Join(", ", parameter.sizes()) + "]");
    }
    groups.push_back("{" + c10::Join(" ", shapes) + "}");
  }
  return c10::Join(" ", groups);
}

}  // namespace

void write_header(torch::serialize::OutputArchive& archive, std::string_view name,
                  const torch::optim::Optimizer& optimizer) {
  archive.write("fwdgrad_format", c10::IValue(kFormatVersion));
  archive.write("fwdgrad_class", c10::IValue(std::string(name)));
  archive.write("fwdgrad_shapes", c10::IValue(describe_shapes(optimizer)));
}

void check_header(torch::serialize::InputArchive& archive, std::string_view name,
                  const torch::optim::Optimizer& optimizer) {
  c10::IValue value;
  TORCH_CHECK_VALUE(archive.try_read("fwdgrad_format", value), name,
                    ": the file was not saved by one of fwdgrad's optimisers.");
  TORCH_CHECK_VALUE(value.toInt() <= kFormatVersion, name, ": the file has format ", value.toInt(),
                    ", but this fwdgrad reads up to ", kFormatVersion, ". Upgrade fwdgrad.");
  archive.read("fwdgrad_class", value);
  TORCH_CHECK_VALUE(value.toStringRef() == name, name, ": the file was saved by ",
                    value.toStringRef(), ".");
  archive.read("fwdgrad_shapes", value);
  TORCH_CHECK_VALUE(value.toStringRef() == describe_shapes(optimizer), name,
                    ": the file is for parameters of shapes ", value.toStringRef(),
                    ", but these have ", describe_shapes(optimizer), ".");
}

void check_learning_rate(std::string_view name, double rate) {
  TORCH_CHECK_VALUE(std::isfinite(rate) && rate >= 0, name,
                    ": the learning rate must be finite and not negative, but is ", rate, ".");
}

void check_group_options(std::string_view name, const torch::optim::OptimizerOptions& options,
                         const torch::optim::OptimizerOptions& defaults) {
  TORCH_CHECK_VALUE(typeid(options) == typeid(defaults), name, ": a group's options must be ",
                    c10::demangle(typeid(defaults).name()), ", but are ",
                    c10::demangle(typeid(options).name()), ".");
  check_learning_rate(name, options.get_lr());
}

}  // namespace fwdgrad::detail
