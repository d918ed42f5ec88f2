#include "apps/support/report/output_file.h"

#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <exception>
#include <stdexcept>
#include <system_error>
#include <tuple>
#include <utility>

namespace fwdgrad::apps {
namespace {

std::filesystem::path draft_of(std::filesystem::path path) { return path += ".part"; }

}  // namespace

OutputFile::OutputFile(std::filesystem::path path, Mode mode)
    : path_(std::move(path)),
      file_(std::fopen(path_.c_str(), mode == Mode::kNew ? "axe" : "ae"), std::fclose) {
  if (!file_) {
    fail(errno);
  }
  std::setvbuf(file_.get(), nullptr, _IONBF, 0);
}

void OutputFile::append(std::string_view text) {
  const int descriptor = fileno(file_.get());
  const auto size = lseek(descriptor, 0, SEEK_END);
  if (std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size()) {
    const int error = errno;
    std::ignore = ftruncate(descriptor, size);
    fail(error);
  }
}

void OutputFile::sync() {
  if (fdatasync(fileno(file_.get())) != 0) {
    fail(errno);
  }
}

void OutputFile::fail(int error) const {
  throw std::system_error(error, std::generic_category(),
                          fmt::format("cannot write {:?}", path_.string()));
}

void replace_file(const std::filesystem::path& path,
                  const std::function<void(const ByteSink&)>& write) {
  const auto draft = draft_of(path);
  std::filesystem::remove(draft);
  try {
    OutputFile file(draft);
    std::exception_ptr failure;
    write([&](const void* bytes, size_t count) {
      try {
        if (!failure) {
          file.append({static_cast<const char*>(bytes), count});
        }
      } catch (const std::system_error&) {
        failure = std::current_exception();
      }
      return count;
    });
    if (failure) {
      std::rethrow_exception(failure);
    }
    file.sync();
  } catch (...) {
    std::filesystem::remove(draft);
    throw;
  }
  std::filesystem::rename(draft, path);
}

void replace_file(const std::filesystem::path& path, std::string_view text) {
  replace_file(path, [&](const ByteSink& sink) { sink(text.data(), text.size()); });
}

void remove_file(const std::filesystem::path& path) {
  std::filesystem::remove(draft_of(path));
  std::filesystem::remove(path);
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

FolderLock::FolderLock(const std::filesystem::path& folder) {
  prepare_output_folder(folder, {});
  folder_.reset(std::fopen(folder.c_str(), "re"));
  if (folder_ && flock(fileno(folder_.get()), LOCK_EX | LOCK_NB) == 0) {
    return;
  }
  const int error = errno;
  if (error == EWOULDBLOCK) {
    throw std::runtime_error(
        fmt::format("the output folder {:?} is in use by another process", folder.string()));
  }
  throw std::system_error(error, std::generic_category(),
                          fmt::format("cannot lock the output folder {:?}", folder.string()));
}

}  // namespace fwdgrad::apps
