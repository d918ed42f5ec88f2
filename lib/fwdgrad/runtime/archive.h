// The parts of everything that fwdgrad saves through torch::save. docs/formats.md lists the files.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize

namespace fwdgrad {

/// Starts each file, and says which class and which parameters it is for.
struct ArchiveHeader {
  std::string_view name;
  /// Those of the parameters, if the class knows them.
  std::string shapes{};

  /// `format` is the version of the class's own layout.
  void write(torch::serialize::OutputArchive& archive, int64_t format = 1) const;

  /// Throws unless `archive` has this header, in a format that this version reads.
  void check(torch::serialize::InputArchive& archive) const;
};

/// Such as "{[3, 2] [3]}".
std::string describe_shapes(at::TensorList tensors);

/// These save and load a list of tensors, of which any may be undefined.
void write_state(torch::serialize::OutputArchive& archive, at::TensorList tensors);
std::vector<at::Tensor> read_state(torch::serialize::InputArchive& archive, size_t count);

/// The same for a list of any length, in an archive of its own under `key`.
void write_tensors(torch::serialize::OutputArchive& archive, const char* key,
                   at::TensorList tensors);
std::vector<at::Tensor> read_tensors(torch::serialize::InputArchive& archive, const char* key);

/// Saves `part` in an archive of its own, under `key`.
template <typename Archive, typename Part>
void write_nested(Archive& archive, const char* key, const Part& part) {
  Archive nested(archive.compilation_unit());
  part.save(nested);
  archive.write(key, nested);
}

}  // namespace fwdgrad
