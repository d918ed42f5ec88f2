// The header that starts everything fwdgrad saves through torch::save. docs/formats.md lists what
// follows it.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>

namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize

namespace fwdgrad::detail {

/// Whom a file is for.
struct ArchiveHeader {
  std::string_view name;
  /// Those of the parameters, if the class knows them.
  std::string shapes{};

  /// Writes these and the format's version.
  void write(torch::serialize::OutputArchive& archive) const;

  /// Throws unless `archive` has this header, in a format that this version reads.
  void check(torch::serialize::InputArchive& archive) const;
};

/// Such as "{[3, 2] [3]}".
std::string describe_shapes(at::TensorList tensors);

}  // namespace fwdgrad::detail
