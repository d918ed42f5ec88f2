#include "apps/support/datasets/data_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <deque>
#include <map>
#include <optional>
#include <regex>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace fwdgrad::apps {
namespace {

namespace fs = std::filesystem;

/// What a file's name says that it holds.
struct DataRole {
  std::string name;
  bool csv;
  bool train;
  bool labels;
};

std::string lower_case_name(const fs::path& path) {
  std::string name = path.filename().string();
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

std::optional<DataRole> data_role(const fs::path& path) {
  static const std::regex pattern(
      R"((?:(.*)[-_. ])?(?:(train|training)|t10k|test|testing))"
      R"((?:[-_.](images|labels)(?:[-_.]idx\d?(?:[-_.](?:ubyte|int))?)?|\.[ct]sv)(?:\.gz)?)");
  const auto name = lower_case_name(path);
  std::smatch match;
  if (!std::regex_match(name, match, pattern)) {
    return std::nullopt;
  }
  return DataRole{.name = match[1],
                  .csv = !match[3].matched,
                  .train = match[2].matched,
                  .labels = match[3] == "labels"};
}

/// Returns whether `folder` holds only a part of a data set: it is named as a file, or as a split.
bool holds_one_part(const fs::path& folder) {
  const auto name = lower_case_name(folder);
  return data_role(folder) || name == "train" || name == "test" || name == "t10k";
}

/// Sorts files into data sets.
class DataSearch {
 public:
  /// With `deep` false, finds only the data sets that are in `top` itself.
  DataSearch(const fs::path& top, bool deep) : top_(top), deep_(deep) {
    folders_.push_back({.path = top, .owner = top, .depth = 0});
    for (; !folders_.empty(); folders_.pop_front()) {
      list(folders_.front());
    }
  }

  [[nodiscard]] std::vector<DataFiles> sets() const {
    std::vector<DataFiles> sets;
    for (const auto& [key, files] : sets_) {
      sets.push_back(files);
    }
    return sets;
  }

 private:
  struct Folder {
    fs::path path;
    /// The folder of the data sets that its files belong to.
    fs::path owner;
    int depth;
  };

  void list(const Folder& folder) {
    std::error_code error;
    const fs::directory_iterator entries(folder.path, error);
    if (error && folder.depth == 0 && deep_) {
      throw std::runtime_error(
          fmt::format("cannot list the data folder {:?}: {}", top_.string(), error.message()));
    }
    if (error || !visited_.insert(fs::canonical(folder.path)).second) {
      return;
    }
    for (const auto& entry : entries) {
      if (++entries_ > kMaxSearchEntries) {
        throw std::runtime_error(fmt::format(
            "{:?} holds more than the limit of {} files and folders; name a folder nearer the data",
            top_.string(), kMaxSearchEntries));
      }
      const auto name = lower_case_name(entry);
      if (name.starts_with('.') || name == "__macosx") {
        continue;
      }
      if (!entry.is_directory(error)) {
        add(entry, folder.owner);
      } else if (const bool part = holds_one_part(entry);
                 folder.depth < kMaxSearchDepth && (deep_ || part)) {
        folders_.push_back({.path = entry,
                            .owner = part ? folder.owner : entry.path(),
                            .depth = folder.depth + 1});
      }
    }
  }

  void add(const fs::path& file, const fs::path& folder) {
    const auto role = data_role(file);
    if (!role) {
      return;
    }
    const DataFiles empty{.folder = folder, .name = role->name, .csv = role->csv};
    auto& set = sets_.try_emplace({role->csv, folder, role->name}, empty).first->second;
    auto& part = role->train ? set.train : set.test;
    auto& chosen = role->labels ? part.labels : part.images;
    // Of several copies the shortest path wins, so a plain file goes before a gzipped one.
    const auto rank = [](const fs::path& path) { return std::pair(path.native().size(), path); };
    if (chosen.empty() || rank(file) < rank(chosen)) {
      chosen = file;
    }
  }

  fs::path top_;
  bool deep_;
  int entries_ = 0;
  std::deque<Folder> folders_;
  std::set<fs::path> visited_;
  std::map<std::tuple<bool, fs::path, std::string>, DataFiles> sets_;
};

DataFiles under_mnist_names(const fs::path& folder) {
  const auto find = [&](const std::string& name) {
    for (auto path : {folder / name, folder / (name + ".gz")}) {
      if (fs::exists(path) && !fs::is_directory(path)) {
        return path;
      }
    }
    return fs::path();
  };
  return {
      .folder = folder,
      .train = {.images = find("train-images-idx3-ubyte"),
                .labels = find("train-labels-idx1-ubyte")},
      .test = {.images = find("t10k-images-idx3-ubyte"), .labels = find("t10k-labels-idx1-ubyte")}};
}

std::vector<DataFiles> sets_in_folder(const fs::path& folder) {
  if (auto mnist = under_mnist_names(folder); mnist.missing().empty()) {
    return {std::move(mnist)};
  }
  auto sets = DataSearch(folder, true).sets();
  if (sets.empty()) {
    throw std::runtime_error(
        fmt::format("the data folder {:?} has no files such as train-images-idx3-ubyte.gz or "
                    "mnist_train.csv, down to {} folders deep; unpack any zip or tar archive",
                    folder.string(), kMaxSearchDepth));
  }
  return sets;
}

std::vector<DataFiles> sets_selected_by(const fs::path& path) {
  const bool is_file = fs::exists(path);
  const auto role = is_file ? data_role(path) : std::nullopt;
  auto name = role ? role->name : lower_case_name(path);
  name.erase(name.find_last_not_of("-_") + 1);

  std::vector<DataFiles> sets;
  for (auto folder = path.parent_path();; folder = folder.parent_path()) {
    sets = DataSearch(folder.empty() ? "." : folder, false).sets();
    std::erase_if(sets, [&](const DataFiles& set) {
      return set.name != name || (role ? set.csv != role->csv : name.empty());
    });
    const bool rest_is_above =
        role && holds_one_part(folder) && (sets.empty() || !sets.front().missing().empty());
    if (!rest_is_above) {
      break;
    }
  }
  if (sets.empty() && is_file) {
    throw std::runtime_error(fmt::format(
        "{:?} is not named as one of a data set's files. Give IDX or CSV files for training and "
        "for testing, such as mnist_train.csv and mnist_test.csv; unpack any archive",
        path.string()));
  }
  if (sets.empty()) {
    throw std::runtime_error(
        fmt::format("there is no data folder {:?}, nor a data set of that name", path.string()));
  }
  return sets;
}

}  // namespace

std::vector<std::string> DataFiles::missing() const {
  std::vector<std::string> names;
  const auto expect = [&](const fs::path& file, std::string_view usual) {
    if (file.empty()) {
      const std::string_view joint = csv ? "_" : "-";
      names.push_back(fmt::format("{}{}{}", name, name.empty() ? "" : joint, usual));
    }
  };
  expect(train.images, csv ? "train.csv" : "train-images-idx3-ubyte");
  if (csv) {
    expect(test.images, "test.csv");
    return names;
  }
  const std::string test_part = name.empty() ? "t10k" : "test";
  expect(train.labels, "train-labels-idx1-ubyte");
  expect(test.images, test_part + "-images-idx3-ubyte");
  expect(test.labels, test_part + "-labels-idx1-ubyte");
  return names;
}

fs::path DataFiles::selector() const {
  if (!csv && !name.empty() && !fs::exists(folder / name)) {
    return folder / name;
  }
  return train.images.empty() ? test.images : train.images;
}

std::vector<DataFiles> find_data_files(const fs::path& path) {
  const auto found = fs::is_directory(path) ? sets_in_folder(path) : sets_selected_by(path);
  std::vector<DataFiles> sets;
  for (const auto& set : found) {
    // Stray files are passed over. Three IDX files of four are not: the user may mean those.
    const bool stray = set.missing().size() > (set.csv ? 0U : 1U);
    const auto is_its_idx = [&](const DataFiles& other) {
      return other.folder == set.folder && other.name == set.name && other.missing().empty();
    };
    if (!stray && std::ranges::none_of(sets, is_its_idx)) {
      sets.push_back(set);
    }
  }
  return sets.empty() ? std::vector{found.front()} : sets;
}

}  // namespace fwdgrad::apps
