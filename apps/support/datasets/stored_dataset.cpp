#include "apps/support/datasets/stored_dataset.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "apps/support/datasets/csv_images.h"
#include "apps/support/datasets/data_files.h"
#include "apps/support/datasets/gzip_reader.h"
#include "apps/support/datasets/idx.h"

namespace fwdgrad::apps {
namespace {

/// Up to this many classes, labels may leave gaps or occur only once.
constexpr size_t kFewClasses = 256;

StoredDataset read_data_files(const DataFiles& files) {
  if (const auto missing = files.missing(); !missing.empty()) {
    throw std::runtime_error(fmt::format("the data folder {:?} lacks {}, gzipped or plain",
                                         files.folder.string(), fmt::join(missing, " and ")));
  }
  const auto read = [&](const ExampleFiles& part) {
    return files.csv ? read_csv_images(part.images) : read_idx_images(part.images, part.labels);
  };
  StoredDataset data{
      .train = read(files.train), .test = read(files.test), .source = files.train.images};
  const auto sorted = [](const auto& names) { return std::multiset(names.begin(), names.end()); };
  if (data.test.names != data.train.names && sorted(data.test.names) == sorted(data.train.names)) {
    refuse_file(files.test.images, "its pixel columns are not in the order of the training file");
  }
  const int64_t pixels = data.train.pixels_each();
  if (data.test.pixels_each() != pixels) {
    const bool unlabelled = files.csv && data.test.pixels_each() == pixels - 1;
    refuse_file(
        files.test.images,
        fmt::format("training images have {} pixels but test images have {}{}", pixels,
                    data.test.pixels_each(), unlabelled ? "; are the labels missing?" : ""));
  }
  return data;
}

/// Returns the data that all of `sets` hold. Names cannot show that two are copies, as MNIST and
/// Fashion-MNIST share theirs, so the contents are compared.
StoredDataset read_only_dataset(const std::vector<DataFiles>& sets,
                                const std::filesystem::path& path) {
  std::set<std::string> names;
  std::vector<std::string> choices;
  for (const auto& set : sets) {
    names.insert(set.name);
    choices.push_back(set.selector().string());
  }
  const auto message = fmt::format("{:?} holds several data sets; name one of {:?}", path.string(),
                                   fmt::join(choices, ", "));
  names.erase("");
  const auto is_partial = [](const DataFiles& set) { return !set.missing().empty(); };
  if (names.size() > 1 || (sets.size() > 1 && std::ranges::any_of(sets, is_partial))) {
    throw std::runtime_error(message);
  }

  auto data = read_data_files(sets.front());
  const auto same = [](const LabelledImages& a, const LabelledImages& b) {
    return a.labels == b.labels && a.pixels == b.pixels;
  };
  for (size_t i = 1; i < sets.size(); ++i) {
    const auto copy = read_data_files(sets[i]);
    if (!same(copy.train, data.train) || !same(copy.test, data.test)) {
      throw std::runtime_error(message);
    }
  }
  return data;
}

}  // namespace

StoredDataset read_dataset(const std::filesystem::path& path) {
  const auto sets = find_data_files(path);
  auto data = read_only_dataset(sets, path);
  const auto& files = sets.front();

  std::set used(data.train.labels.begin(), data.train.labels.end());
  used.insert(data.test.labels.begin(), data.test.labels.end());
  const int32_t largest = *used.rbegin();
  if (std::cmp_greater_equal(largest, std::max(kFewClasses, 2 * used.size()))) {
    const bool in_train = std::ranges::max(data.train.labels) == largest;
    const auto& part = in_train ? files.train : files.test;
    const auto& labels = in_train ? data.train.labels : data.test.labels;
    refuse_file(
        files.csv ? part.images : part.labels,
        fmt::format("label number {} is {}, but there are only {} different labels",
                    std::ranges::find(labels, largest) - labels.begin() + 1, largest, used.size()));
  }

  // Under MNIST's names a label is a digit, even in a sample that has no 0.
  const bool from_one = *used.begin() == 1 && !files.name.empty() && files.name != "mnist";
  if (from_one) {
    for (auto* labels : {&data.train.labels, &data.test.labels}) {
      std::ranges::for_each(*labels, [](int32_t& label) { --label; });
    }
  }
  data.classes = from_one ? largest : largest + 1;
  return data;
}

}  // namespace fwdgrad::apps
