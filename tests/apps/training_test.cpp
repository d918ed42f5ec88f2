#include "apps/mnist_compare/experiments/training.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "apps/mnist_compare/experiments/examples.h"
#include "apps/mnist_compare_place.h"

namespace fwdgrad::testing {
namespace {

/// For the tiny data set: BatchNorm, dropout and a linear layer.
constexpr const char* kFlatForward = R"(
def forward(self, x):
    x = torch.batch_norm(x, None, None, self.mean, self.var, self.training, 0.1, 1e-5, False)
    return torch.linear(torch.dropout(x, 0.25, self.training), self.weight)
)";

constexpr const char* kImageForward = R"(
def forward(self, x):
    return torch.conv2d(x, self.weight.view([3, 1, 2, 2])).flatten(1)
)";

std::string save_script(const fs::path& path, const std::string& forward) {
  torch::jit::Module script("Classifier");
  script.register_attribute("training", c10::BoolType::get(), false);
  script.register_parameter("weight", at::linspace(-1, 1, 12).view({3, 4}).requires_grad_(), false);
  script.register_buffer("mean", at::zeros(4));
  script.register_buffer("var", at::ones(4));
  script.define(forward);
  script.save(path);
  return path;
}

apps::Dataset tiny_data(const ComparePlace& place) {
  return apps::load_dataset(place.folder / "tiny", at::kCPU);
}

const apps::Outcome& train_to_end(apps::Training& training) {
  while (!training.done()) {
    training.step();
  }
  return training.finish();
}

}  // namespace

TEST_CASE("A run goes on from a checkpoint to the same bits", "[experiments]") {
  using apps::Method, apps::OptimizerKind;
  const ComparePlace place;
  const std::string model = GENERATE("mlp", "cnn", "file");
  const auto method =
      GENERATE(Method::kBackprop, Method::kEvolutionStrategy, Method::kDiagonalAndBiasControl,
               Method::kBiased, Method::kLearnedControl, Method::kGuidedStrategy);
  const auto optimizer = GENERATE(OptimizerKind::kMomentum, OptimizerKind::kAdam);
  CAPTURE(model, method, optimizer);
  const apps::Protocol protocol{
      .model = model == "file" ? save_script(place.folder / "model.pt", kFlatForward) : model,
      .depth = 2,
      .epochs = 4,
      .batch_size = 3,
      .sigma = 0.01,
      .optimizer = optimizer,
      .schedule = apps::Schedule::kCosine};
  const auto data = tiny_data(place);
  const apps::Architecture architecture(protocol, data.image_shape, data.classes, at::kCPU);
  const apps::Experiment experiment{
      .protocol = protocol, .architecture = architecture, .data = data};
  const apps::Run run{.method = method, .population = 3, .width = 5, .learning_rate = 0.01};
  const auto checkpoint = place.folder / "checkpoint.pt";

  apps::Training whole(experiment, run);
  for (int step = 0; step < 3; ++step) {
    whole.step();
  }
  whole.save(checkpoint);
  REQUIRE_FALSE(train_to_end(whole).diverged);

  // Nor does it matter that this one is evaluated along the way.
  auto watched = experiment;
  watched.accuracy_points = 8;
  apps::Training resumed(watched, run);
  REQUIRE(resumed.load(checkpoint));
  REQUIRE(train_to_end(resumed).train_loss == whole.outcome().train_loss);
  REQUIRE(resumed.outcome().curve.size() == 8);
  for (size_t i = 0; i < whole.network().state.size(); ++i) {
    REQUIRE(resumed.network().state[i].second.equal(whole.network().state[i].second));
  }

  auto other = run;
  other.repeat = 1;
  REQUIRE_FALSE(apps::Training(experiment, other).load(checkpoint));
}

TEST_CASE("A built-in model has the size that it claims", "[experiments]") {
  const apps::Protocol protocol{.model = GENERATE("mlp", "cnn"), .depth = GENERATE(1, 3)};
  const apps::Architecture architecture(protocol, {7, 10}, 4, at::kCPU);
  const auto network = architecture.build(5, 0);
  int64_t weights = 0;
  for (const auto& parameter : network.module->parameters()) {
    weights += parameter.numel();
  }
  REQUIRE(architecture.size(5).weights == weights);
  REQUIRE(std::ssize(network.state) == 2 * (protocol.depth + 1));
  REQUIRE(network.logits(at::ones({2, 70})).sizes().equals({2, 4}));
}

TEST_CASE("The cosine schedule falls from the full rate to zero", "[experiments]") {
  const apps::Protocol protocol{.schedule = apps::Schedule::kCosine};
  REQUIRE(protocol.rate_factor(0, 6) == 1);
  REQUIRE_THAT(protocol.rate_factor(2, 6), WithinAbs(0.75, 1e-15));
  REQUIRE_THAT(protocol.rate_factor(6, 6), WithinAbs(0, 1e-15));
}

TEST_CASE("The validation split shares out the training examples", "[experiments]") {
  const auto numbers = at::arange(60);
  const apps::Dataset data{.train = {.images = numbers.view({60, 1}), .labels = numbers},
                           .test = {}};
  const auto split = apps::validation_split(data, 0);
  REQUIRE(split.test.size() == 10);
  REQUIRE(split.test.images.flatten().equal(split.test.labels));
  REQUIRE(at::cat({split.train.labels, split.test.labels}).msort().equal(numbers));
  REQUIRE(split.test.labels.max().item<int64_t>() - split.test.labels.min().item<int64_t>() > 9);
}

TEST_CASE("A TorchScript model trains, and its saved weights give its loss", "[app][script]") {
  ComparePlace place;
  const bool flat = GENERATE(true, false);
  const auto path =
      save_script(place.folder / "it's `a` \"model\".pt", flat ? kFlatForward : kImageForward);
  const auto rows = place.results(
      "--data tiny --methods bp,fg,es --populations 20 --lrs 0.05 --sigma 0.001 --save-models",
      {"--model", path});
  REQUIRE(rows.size() == 3);
  const auto data = tiny_data(place);
  const auto inputs = apps::to_inputs(data.train.images);
  for (const auto& row : rows) {
    const auto bytes = read_file(
        place.out / "trained" /
        (row.at("method") + "_population" + row.at("population") + "_width0_lr0.05_repeat0.pt"));
    REQUIRE_THAT(bytes, !ContainsSubstring("torch.jit"));  // Python's `weights_only` allows none.
    const auto state = torch::jit::pickle_load({bytes.begin(), bytes.end()}).toGenericDict();
    const auto weight = state.at("weight").toTensor();
    const auto mean = state.at("mean").toTensor();
    REQUIRE_FALSE(weight.flatten().allclose(at::linspace(-1, 1, 12)));
    // BatchNorm saw three batches, and no evaluation.
    REQUIRE(mean.allclose(inputs.mean(0) * (flat ? 1 - 0.9 * 0.9 * 0.9 : 0)));
    const auto features =
        flat ? (inputs - mean) / (state.at("var").toTensor() + 1e-5).sqrt() : inputs;
    const auto logits = features.mm(weight.t());
    REQUIRE_THAT(std::stod(row.at("train_loss")),
                 WithinRel(at::cross_entropy_loss(logits, data.train.labels).item<double>(), 1e-5));
  }

  const std::string again = "--config out1/settings.toml --resume --out out1";
  place.output(again);
  save_script(path, flat ? kImageForward : kFlatForward);
  place.require_refused(again, "the model's file is not what it was");
}

TEST_CASE("A TorchScript model that cannot serve is refused in one line", "[app][script]") {
  const ComparePlace place;
  const auto refused = [&](const std::string& body, const std::string& cause) {
    save_script(place.folder / "model.pt", "def forward(self, x):\n    " + body + "\n");
    place.require_refused("--data tiny --model model.pt", cause);
  };
  refused("return x.mm(self.weight)", "does not fit the data, which needs logits [N, 3]");
  refused("return x.mm(self.weight.t())[:, :2]", "returns Float [7, 2]");
  refused("return x.mm(self.weight.t()), x", "not a tensor");
  refused("return torch.dropout(x, 0.5, True).mm(self.weight.t())", "even in evaluation");
  refused("self.mean = self.mean + 1\n    return x.mm(self.weight.t())", "assigns to \"mean\"");
  refused("return torch.cdist(x.view([-1, 4]), self.weight)", "fg cannot train this model");

  auto bytes = read_file(place.folder / "model.pt");
  bytes.at(64) ^= 1;  // The first record starts here.
  write_file(place.folder / "model.pt", bytes);
  place.require_refused("--data tiny --model model.pt", "fails its CRC");
}

}  // namespace fwdgrad::testing
