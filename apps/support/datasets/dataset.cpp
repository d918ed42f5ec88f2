#include "apps/support/datasets/dataset.h"

#include <ATen/ops/from_blob.h>

#include <memory>
#include <utility>

#include "apps/support/datasets/stored_dataset.h"

namespace fwdgrad::apps {
namespace {

Examples to_examples(LabelledImages images, at::Device device) {
  const auto owner = std::make_shared<LabelledImages>(std::move(images));
  const int64_t count = std::ssize(owner->labels);
  const auto pixels = at::from_blob(
      owner->pixels.data(), {count, owner->pixels_each()}, [owner](void*) {}, at::kByte);
  const auto labels = at::from_blob(owner->labels.data(), {count}, at::kInt);
  return {.images = pixels.to(device), .labels = labels.to(device, at::kLong)};
}

}  // namespace

Dataset load_dataset(const std::filesystem::path& folder, at::Device device) {
  auto stored = read_dataset(folder);
  auto shape = stored.train.shape;
  return {.train = to_examples(std::move(stored.train), device),
          .test = to_examples(std::move(stored.test), device),
          .classes = stored.classes,
          .image_shape = std::move(shape),
          .source = std::move(stored.source)};
}

}  // namespace fwdgrad::apps
