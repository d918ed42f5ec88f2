#include "fwdgrad/report/output_file.h"

#include <fmt/format.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace fwdgrad::detail {

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "wx"), std::fclose) {
  if (!file_) {
    fail();
  }
}

void OutputFile::append(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size() ||
      std::fflush(file_.get()) != 0) {
    fail();
  }
}

void OutputFile::fail() const {
  const int error = errno;
  throw std::system_error(error, std::generic_category(),
                          fmt::format("cannot write {:?}", path_.string()));
}

void prepare_output_folder(const std::filesystem::path& folder,
                           std::span<const std::string_view> names) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    throw std::system_error(error,
                            fmt::format("cannot create the output folder {:?}", folder.string()));
  }
  for (const auto name : names) {
    if (std::filesystem::exists(folder / name, error)) {
      throw std::runtime_error(
          fmt::format("the output folder {:?} already holds {}. Choose another, or move that away",
                      folder.string(), name));
    }
  }
}

}  // namespace fwdgrad::detail
