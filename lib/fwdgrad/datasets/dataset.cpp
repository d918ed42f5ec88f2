#include "fwdgrad/datasets/dataset.h"

#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>

#include "fwdgrad/datasets/idx.h"

namespace fwdgrad::detail {
namespace {

namespace fs = std::filesystem;

fs::path find_file(const fs::path& folder, const std::string& name) {
  for (auto path : {folder / name, folder / (name + ".gz")}) {
    if (fs::exists(path)) {
      return path;
    }
  }
  throw std::runtime_error(
      fmt::format("the data folder {0:?} has neither {1} nor {1}.gz", folder.string(), name));
}

at::Tensor read_tensor(const fs::path& path) {
  const auto array = std::make_shared<IdxArray>(read_idx(path));
  return at::from_blob(array->values.data(), array->shape, [array](void*) {}, at::kByte);
}

Examples load_examples(const fs::path& folder, const std::string& part, at::Device device) {
  const auto images_path = find_file(folder, part + "-images-idx3-ubyte");
  const auto labels_path = find_file(folder, part + "-labels-idx1-ubyte");
  const auto images = read_tensor(images_path);
  const auto labels = read_tensor(labels_path);
  if (images.dim() < 2 || labels.dim() != 1 || images.size(0) != labels.size(0)) {
    throw std::runtime_error(fmt::format(
        "{:?} has shape {} and {:?} has shape {}, which is not one label for each image",
        images_path.string(), images.sizes().vec(), labels_path.string(), labels.sizes().vec()));
  }
  return {.images = images.to(device), .labels = labels.to(device, at::kLong)};
}

}  // namespace

Dataset load_dataset(const fs::path& folder, at::Device device) {
  if (!fs::is_directory(folder)) {
    throw std::runtime_error(fmt::format("there is no data folder {:?}", folder.string()));
  }
  Dataset data{.train = load_examples(folder, "train", device),
               .test = load_examples(folder, "t10k", device)};
  data.image_shape = data.train.images.sizes().slice(1).vec();
  data.train.images = data.train.images.flatten(1);
  data.test.images = data.test.images.flatten(1);
  if (data.test.images.size(1) != data.pixels()) {
    throw std::runtime_error(
        fmt::format("in {:?}, training images have {} pixels but test images "
                    "have {}",
                    folder.string(), data.pixels(), data.test.images.size(1)));
  }
  data.classes =
      1 + std::max(data.train.labels.max().item<int64_t>(), data.test.labels.max().item<int64_t>());
  return data;
}

}  // namespace fwdgrad::detail
