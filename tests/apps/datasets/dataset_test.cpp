#include "apps/support/datasets/dataset.h"

#include "support/files.h"
#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("The bundled MNIST is complete", "[dataset]") {
  const auto data = apps::load_dataset(FWDGRAD_MNIST, at::kCPU);
  REQUIRE(data.train.images.sizes() == at::IntArrayRef{60000, 784});
  REQUIRE(data.test.images.sizes() == at::IntArrayRef{10000, 784});
  REQUIRE(data.classes == 10);
  REQUIRE(data.train.labels.slice(0, 0, 5).equal(torch::tensor({5, 0, 4, 1, 9})));
  REQUIRE(apps::to_inputs(data.test.images).max().item<double>() == 1);
}

TEST_CASE("CSV files give the same tensors as IDX files", "[dataset]") {
  const TemporaryFolder folder;
  write_tiny_dataset(folder / "idx");
  write_file(folder / "mnist_train.csv",
             "0,97,98,99,100\n1,101,102,103,104\n2,105,106,107,108\n1,109,110,111,112\n"
             "0,113,114,115,116\n");
  write_file(folder / "mnist_test.csv", "2,117,118,119,120\n0,121,122,65,66\n");
  const auto data = apps::load_dataset(folder / GENERATE("idx", "mnist"), at::kCPU);
  REQUIRE(data.train.images.equal(torch::arange(97, 117, at::kByte).view({5, 4})));
  REQUIRE(
      data.test.images.equal(torch::tensor({{117, 118, 119, 120}, {121, 122, 65, 66}}, at::kByte)));
  REQUIRE(data.train.labels.equal(torch::tensor({0, 1, 2, 1, 0})));
  REQUIRE(data.test.labels.equal(torch::tensor({2, 0})));
  REQUIRE(data.image_shape == std::vector<int64_t>{2, 2});
  REQUIRE(data.classes == 3);
}

TEST_CASE("Files that do not make a data set are refused", "[dataset]") {
  const TemporaryFolder folder;
  const auto load = [&] { return apps::load_dataset(folder.path(), at::kCPU); };
  REQUIRE_THROWS_WITH(load(), ContainsSubstring("train-images-idx3-ubyte.gz"));
  write_tiny_dataset(folder.path());
  REQUIRE(load().classes == 3);
  write_file(folder / "t10k-images-idx3-ubyte", idx_bytes({2, 1, 3}, "abcdef"));
  REQUIRE_THROWS_WITH(load(), ContainsSubstring("4 pixels but test images have 3"));
  write_file(folder / "t10k-images-idx3-ubyte", idx_bytes({1, 2, 2}, "abcd"));
  REQUIRE_THROWS_WITH(load(), ContainsSubstring("one label for each image"));
}

}  // namespace fwdgrad::testing
