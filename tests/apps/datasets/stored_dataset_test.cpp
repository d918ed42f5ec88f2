#include "apps/support/datasets/stored_dataset.h"

#include <fmt/format.h>

#include <array>
#include <numeric>

#include "apps/datasets/samples.h"

namespace fwdgrad::testing {
namespace {

/// A folder for data sets whose images each have four pixels of 100 plus the label.
struct Downloads : TemporaryFolder {
  using Labels = std::vector<int32_t>;

  void write(const std::string& name, std::string_view bytes) const {
    fs::create_directories((path() / name).parent_path());
    write_file(path() / name, bytes);
  }

  /// `pattern` takes the split, "images" or "labels", and the number of dimensions.
  void write_idx(const std::string& pattern, const Labels& labels = {0, 2, 1},
                 const std::string& test = "t10k", bool gzip = false) const {
    std::string pixels;
    for (const int32_t label : labels) {
      pixels.append(4, static_cast<char>(100 + label));
    }
    const auto count = static_cast<uint32_t>(labels.size());
    const auto images = idx_bytes({count, 2, 2}, pixels);
    const auto list = idx_bytes({count}, std::string(labels.begin(), labels.end()));
    for (const auto& split : {std::string("train"), test}) {
      write(fmt::format(fmt::runtime(pattern), split, "images", 3),
            gzip ? gzipped(images) : images);
      write(fmt::format(fmt::runtime(pattern), split, "labels", 1), gzip ? gzipped(list) : list);
    }
  }

  void write_csv(const std::string& pattern, const Labels& labels = {0, 2, 1}) const {
    std::string text;
    for (const int32_t label : labels) {
      text += fmt::format("{0},{1},{1},{1},{1}\n", label, 100 + (label % 100));
    }
    write(fmt::format(fmt::runtime(pattern), "train"), text);
    write(fmt::format(fmt::runtime(pattern), "test"), text);
  }

  [[nodiscard]] apps::StoredDataset read(std::string_view name = "") const {
    return apps::read_dataset(path() / name);
  }

  void require_usual_data(std::string_view name = "") const {
    const auto data = read(name);
    for (const auto& part : {data.train, data.test}) {
      REQUIRE(part.labels == Labels{0, 2, 1});
      REQUIRE(std::string(part.pixels.begin(), part.pixels.end()) == "ddddffffeeee");
      REQUIRE(part.shape == std::vector<int64_t>{2, 2});
    }
    REQUIRE(data.classes == 3);
  }

  void require_refusal(const std::string& file, const std::string& cause) const {
    REQUIRE_THROWS_WITH(read(), ContainsSubstring(file) && ContainsSubstring(cause));
  }
};

const std::string kMnistNames = "{0}-{1}-idx{2}-ubyte";

}  // namespace

TEST_CASE("IDX files are found from the top folder under any usual name", "[stored]") {
  const std::string pattern =
      GENERATE(kMnistNames, kMnistNames + ".gz", "{}-{}.idx{}-ubyte", "MNIST/raw/" + kMnistNames,
               "{0}-{1}-idx{2}-ubyte/{0}-{1}.idx{2}-ubyte", "{0}/" + kMnistNames,
               "a/b/c/d/emnist-digits-" + kMnistNames, "KMNIST_{}_{}.IDX{}_UBYTE.GZ");
  CAPTURE(pattern);
  const Downloads folder;
  folder.write_idx(pattern, {0, 2, 1}, GENERATE("t10k", "test"), GENERATE(true, false));
  folder.require_usual_data();
}

TEST_CASE("CSV files are found from the top folder under any usual name", "[stored]") {
  const Downloads folder;
  folder.write_csv(GENERATE("mnist_{}.csv", "{}.tsv", "archive/emnist-mnist-{}.csv.gz",
                            "mnist_{0}.csv/mnist_{0}.csv", "My digits {}.CSV"));
  folder.require_usual_data();
}

TEST_CASE("Copies, stray files and links are not other data sets", "[stored]") {
  const Downloads folder;
  folder.write_idx("MNIST/raw/" + kMnistNames);
  folder.write_idx("MNIST/raw/" + kMnistNames + ".gz", {0, 2, 1}, "t10k", true);
  folder.write_idx("backup/" + kMnistNames);
  folder.write_csv("mnist_{}.csv");
  for (const std::string hidden : {"MNIST/raw/._", "__MACOSX/", ".Trash/"}) {
    folder.write_idx(hidden + kMnistNames, {5, 6});
  }
  folder.write("titanic/train.csv", "other data");
  fs::create_directory_symlink(folder.path(), folder / "loop");
  folder.require_usual_data();
}

TEST_CASE("MNIST's four names in the folder itself go before all else", "[stored]") {
  const Downloads folder;
  folder.write_idx(kMnistNames, {1, 3});
  for (const std::string other : {"emnist-letters-", "raw/"}) {
    folder.write_idx(other + kMnistNames);
  }
  folder.write_idx(kMnistNames + ".gz");
  folder.write_csv("mnist_{}.csv");
  REQUIRE(folder.read().train.labels == std::vector{1, 3});
  REQUIRE(folder.read().classes == 4);
  folder.require_usual_data("emnist-letters");
  folder.write_idx("test/" + kMnistNames);
  folder.require_usual_data("test/train-images-idx3-ubyte");
}

TEST_CASE("Several data sets are listed, each by a path that picks it", "[stored]") {
  const Downloads folder;
  std::array<std::string, 2> choices;
  SECTION("By name") {
    folder.write_idx("gzip/emnist-digits-" + kMnistNames);
    folder.write_idx("gzip/emnist-balanced-" + kMnistNames, {0, 4});
    folder.write_csv("gzip/emnist-digits-{}.csv");
    choices = {"gzip/emnist-digits", "gzip/emnist-balanced"};
  }
  SECTION("By folder") {
    folder.write_idx("MNIST/raw/" + kMnistNames);
    folder.write_idx("FashionMNIST/raw/" + kMnistNames + "/" + kMnistNames, {0, 4});
    choices = {"MNIST/raw/train-images-idx3-ubyte",
               "FashionMNIST/raw/train-images-idx3-ubyte/train-images-idx3-ubyte"};
  }
  SECTION("By format") {
    folder.write_idx("{}-{}.idx{}-ubyte");
    folder.write_csv("fashion-mnist_{}.csv", {0, 4});
    choices = {"train-images.idx3-ubyte", "fashion-mnist_train.csv"};
  }
  for (const auto& choice : choices) {
    folder.require_refusal('"' + (folder / choice).string() + '"', "several data sets");
  }
  folder.require_usual_data(choices[0]);
  REQUIRE(folder.read(choices[1]).classes == 5);
  REQUIRE_THROWS_WITH(folder.read("gzip/emnist"), ContainsSubstring("no data folder"));
}

TEST_CASE("Classes come from the labels, which may start at 1", "[stored]") {
  const auto [classes, first] = GENERATE(std::pair(26, 1), std::pair(47, 0), std::pair(62, 0));
  std::vector<int32_t> labels(classes);
  std::iota(labels.rbegin(), labels.rend(), first);
  const Downloads folder;
  folder.write_idx("idx/emnist-letters-" + kMnistNames, labels, "test");
  folder.write_csv("csv/emnist-letters-{}.csv", labels);
  const auto data = folder.read(GENERATE("", "idx", "csv"));
  std::iota(labels.rbegin(), labels.rend(), 0);
  REQUIRE(data.classes == classes);
  REQUIRE(data.train.labels == labels);
  REQUIRE(data.test.labels == labels);
}

TEST_CASE("QMNIST is read under its own names", "[stored]") {
  const Downloads folder;
  folder.write_idx("qmnist-" + kMnistNames + ".gz", {0, 2, 1}, "test", true);
  std::vector<int32_t> table(24, 279260);
  table[0] = 0;
  table[8] = 2;
  table[16] = 1;
  for (const std::string split : {"qmnist-train", "qmnist-test"}) {
    fs::remove(folder / (split + "-labels-idx1-ubyte.gz"));
    folder.write(split + "-labels-idx2-int.gz", gzipped(idx_integers({3, 8}, table)));
    folder.write(split + "-labels.tsv.gz", "not read");
  }
  folder.write("xnist-images-idx3-ubyte.xz", "not read");
  folder.require_usual_data();
}

TEST_CASE("A missing or mismatched file is named", "[stored]") {
  const Downloads folder;
  folder.write_idx("a/b/c/d/e/" + kMnistNames);
  folder.require_refusal("mnist_train.csv", "4 folders deep");
  folder.write_idx("raw/" + kMnistNames);
  folder.write("raw/t10k-labels-idx1-ubyte", idx_bytes({2}, "ab"));
  folder.require_refusal("t10k-labels-idx1-ubyte", "2 labels");
  fs::remove(folder / "raw/t10k-labels-idx1-ubyte");
  folder.require_refusal("raw", "lacks t10k-labels-idx1-ubyte");
  // A download that is not finished does not silently give way to another data set.
  folder.write_csv("other_{}.csv");
  folder.require_refusal("raw", "several data sets");
}

TEST_CASE("Two CSV files must have their pixels in one order", "[stored]") {
  const Downloads folder;
  folder.write("train.csv", "label,a,b\n0,7,8\n1,7,9\n");
  folder.write("test.csv", "a,b,label\n7,8,0\n");
  REQUIRE(folder.read().test.pixels == std::vector<uint8_t>{7, 8});
  folder.write("test.csv", "label,b,a\n0,8,7\n");
  folder.require_refusal("test.csv", "not in the order");
}

TEST_CASE("A first column that cannot be the labels is refused", "[stored]") {
  const Downloads folder;
  folder.write_csv("{}.csv", {0, 0, 0});
  folder.require_refusal("train.csv", "almost constant");
  folder.write_csv("{}.csv", {0, 1, 5555, 1});
  folder.require_refusal("train.csv", "label number 3 is 5555");

  std::vector<int32_t> index(300);
  std::iota(index.rbegin(), index.rend(), 0);
  folder.write_csv("{}.csv", index);
  folder.require_refusal("train.csv", "counts the rows");

  folder.write_csv("{}.csv");
  folder.write("test.csv", "a,b,c,d\n0,9,255,3\n");
  folder.require_refusal("test.csv", "are the labels missing?");
  folder.write("test.csv", "ImageId,p1,p2,p3,p4\n1,0,9,255,3\n2,0,2,0,7\n");
  folder.require_refusal("test.csv", "If the file has labels");
}

TEST_CASE("A file that is no part of a data set is not said to be missing", "[stored]") {
  const Downloads folder;
  const std::string name = GENERATE("mnist_784.csv", "mnist.npz");
  folder.write(name, "5,0,9,255,3\n");
  REQUIRE_THROWS_WITH(folder.read(name), ContainsSubstring("is not named as one of a data set's"));
}

}  // namespace fwdgrad::testing
