#include <map>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

namespace functional = nn::functional;

/// Three stock layers and a batch, from which the tests put closures together.
struct StockLayers : nn::Module {
  explicit StockLayers(int64_t features = 7)
      : first(register_module("first", nn::Linear(features, 5))),
        second(register_module("second", nn::Linear(5, 5))),
        last(register_module("last", nn::Linear(5, 3))),
        x(torch::randn({6, features}, at::kDouble)) {
    to(at::kDouble);
  }

  using Step = std::function<at::Tensor(const at::Tensor&)>;

  at::Tensor through(const Step& between, const at::Tensor& inputs) {
    return last(between(second(between(first(inputs)))));
  }
  at::Tensor logits() { return through(at::tanh, x); }
  [[nodiscard]] at::Tensor entropy(const at::Tensor& values) const {
    return functional::cross_entropy(values, labels);
  }
  at::Tensor with(const Step& between) { return entropy(through(between, x)); }

  nn::Linear first;
  nn::Linear second;
  nn::Linear last;
  at::Tensor x;
  at::Tensor labels = torch::tensor({0, 2, 1, 1, 0, 2});
  at::Tensor targets = torch::randn({6, 3}, at::kDouble);
};

using Net = StockLayers;
using Closures = std::map<std::string, at::Tensor (*)(Net&)>;
using Entropy = functional::CrossEntropyFuncOptions;

const Closures kPerceptronClosures{
    {"ReLU", [](Net& n) { return n.with(at::relu); }},
    {"ReLU in place", [](Net& n) { return n.with([](const auto& h) { return h.relu_(); }); }},
    {"ELU", [](Net& n) { return n.with([](const auto& h) { return at::elu(h); }); }},
    {"GELU", [](Net& n) { return n.with([](const auto& h) { return at::gelu(h); }); }},
    {"dropout in eval mode",
     [](Net& n) {
       return n.with([](const auto& h) { return at::dropout(h.tanh(), 0.5, false); });
     }},
    {"linear, on inputs of three dimensions",
     [](Net& n) {
       auto h = at::linear(n.x.view({2, 3, -1}), n.first->weight, n.first->bias).tanh();
       h = at::linear(h, n.second->weight, n.second->bias).tanh();
       return n.entropy(at::linear(h, n.last->weight, n.last->bias).flatten(0, 1));
     }},
    {"random inputs that are overwritten",
     [](Net& n) {
       const auto inputs = at::dropout(n.x, 0.5, true);
       const auto labels = n.labels.clone();
       auto loss = functional::cross_entropy(n.through(at::tanh, inputs), labels);
       inputs.zero_();
       labels.zero_();
       return loss;
     }},
    {"summed cross-entropy",
     [](Net& n) {
       return functional::cross_entropy(n.logits(), n.labels, Entropy().reduction(torch::kSum));
     }},
    {"an ignored label",
     [](Net& n) {
       return functional::cross_entropy(n.logits(), n.labels.masked_fill(n.labels == 1, -100));
     }},
    {"an ignored class, unreduced",
     [](Net& n) {
       return functional::cross_entropy(n.logits(), n.labels,
                                        Entropy().ignore_index(2).reduction(torch::kNone))
           .mean();
     }},
    {"nll_loss", [](Net& n) { return functional::nll_loss(n.logits().log_softmax(1), n.labels); }},
    {"a scaled loss", [](Net& n) { return -3 * n.entropy(n.logits()) / 7; }},
    {"mse_loss", [](Net& n) { return functional::mse_loss(n.logits(), n.targets); }},
    {"summed mse_loss",
     [](Net& n) { return at::mse_loss(n.targets, n.logits(), at::Reduction::Sum); }},
    {"square", [](Net& n) { return (n.logits() - n.targets).square().mean(); }},
    {"pow", [](Net& n) { return (n.targets - n.logits()).pow(2).sum(1).mean(); }},
    {"a product",
     [](Net& n) {
       const auto error = n.logits() - n.targets;
       return (error * error).sum();
     }},
    {"an accuracy on the side",
     [](Net& n) {
       const auto logits = n.logits();
       std::ignore = logits.detach().argmax(1).eq(n.labels).sum();
       return n.entropy(logits);
     }},
};

const Closures kNearMisses{
    {"a penalty", [](Net& n) { return n.entropy(n.logits()) + n.first->weight.square().sum(); }},
    {"a penalty in place", [](Net& n) { return n.entropy(n.logits()).add_(n.last->bias.sum()); }},
    {"a scale from a parameter", [](Net& n) { return n.entropy(n.logits()) * n.last->bias.sum(); }},
    {"a write to a weight",
     [](Net& n) {
       n.first->weight.data().clamp_(-9, 9);
       return n.entropy(n.logits());
     }},
    {"a squared loss", [](Net& n) { return n.entropy(n.logits()).square(); }},
    {"a temperature", [](Net& n) { return n.entropy(n.logits() / 2); }},
    {"an activation at the end", [](Net& n) { return n.entropy(n.logits().tanh()); }},
    {"no activation", [](Net& n) { return n.with([](const auto& h) { return h; }); }},
    {"two activations in a row",
     [](Net& n) { return n.with([](const auto& h) { return h.tanh().tanh(); }); }},
    {"two kinds of activation",
     [](Net& n) { return n.entropy(n.last(n.second(n.first(n.x).relu()).tanh())); }},
    {"ELU with a coefficient",
     [](Net& n) { return n.with([](const auto& h) { return at::elu(h, 2); }); }},
    {"approximate GELU",
     [](Net& n) { return n.with([](const auto& h) { return at::gelu(h, "tanh"); }); }},
    {"dropout in training",
     [](Net& n) { return n.with([](const auto& h) { return at::dropout(h.tanh(), 0.5, true); }); }},
    {"a write through data",
     [](Net& n) {
       return n.with([](const auto& h) {
         h.data().mul_(2);
         return h.tanh();
       });
     }},
    {"a write to out",
     [](Net& n) {
       return n.with([](at::Tensor h) {
         at::tanh_out(h, h.detach());
         return h.tanh();
       });
     }},
    {"a detached layer",
     [](Net& n) { return n.with([](const auto& h) { return h.tanh().detach(); }); }},
    {"a skip connection",
     [](Net& n) {
       const auto h = n.first(n.x).tanh();
       return n.entropy(n.last(n.second(h).tanh() + h));
     }},
    {"a layer left out", [](Net& n) { return n.entropy(n.last(n.first(n.x).tanh())); }},
    {"a layer that runs twice",
     [](Net& n) {
       return n.entropy(n.last(n.second(n.second(n.first(n.x).tanh()).tanh()).tanh()));
     }},
    {"another layer's bias",
     [](Net& n) {
       return n.entropy(
           n.last(at::linear(n.first(n.x).tanh(), n.second->weight, n.first->bias).tanh()));
     }},
    {"an untransposed weight",
     [](Net& n) {
       return n.entropy(n.last(n.second->bias.addmm(n.first(n.x).tanh(), n.second->weight).tanh()));
     }},
    {"inputs from a parameter",
     [](Net& n) { return n.entropy(n.through(at::tanh, n.x + n.first->weight[0])); }},
    {"a branch on a value",
     [](Net& n) {
       const auto loss = n.entropy(n.logits());
       return loss.item<double>() > 100 ? 2 * loss : loss;
     }},
    {"labels from the outputs",
     [](Net& n) {
       const auto logits = n.logits();
       return functional::cross_entropy(logits, logits.argmax(1));
     }},
    {"soft labels",
     [](Net& n) { return functional::cross_entropy(n.logits(), n.targets.softmax(1)); }},
    {"smoothed labels",
     [](Net& n) {
       return functional::cross_entropy(n.logits(), n.labels, Entropy().label_smoothing(0.1));
     }},
    {"class weights",
     [](Net& n) {
       return functional::cross_entropy(n.logits(), n.labels, Entropy().weight(n.targets[0].abs()));
     }},
    {"nll_loss of logits", [](Net& n) { return functional::nll_loss(n.logits(), n.labels); }},
    {"a softmax over examples",
     [](Net& n) { return functional::nll_loss(n.logits().log_softmax(0), n.labels); }},
    {"other rows",
     [](Net& n) {
       return functional::cross_entropy(n.logits().view({3, 6}), n.labels.slice(0, 3));
     }},
    {"broadcast targets", [](Net& n) { return (n.logits() - n.targets[0]).square().mean(); }},
    {"a fourth power", [](Net& n) { return (n.logits() - n.targets).pow(4).mean(); }},
    {"weighted errors",
     [](Net& n) { return ((n.logits() - n.targets).square() * n.targets).mean(); }},
};

/// Requires that `backend` answers, and measures as the torch backend does on the same noise.
void require_as_torch_backend(const nn::Module& net, const Objective& objective,
                              EstimatorOptions options, Backend backend = Backend::kFused) {
  options.population = 6;
  options.reduced_draw = false;
  torch::manual_seed(3);
  const auto actual = Estimator(net, options).estimate(objective);
  REQUIRE(actual.backend == backend);
  options.backend = Backend::kTorch;
  torch::manual_seed(3);
  const auto expected = Estimator(net, options).estimate(objective);
  REQUIRE(expected.backend == Backend::kTorch);
  require_same_estimate(actual, expected, 1e-9);
}

}  // namespace

TEST_CASE("A closure that is a perceptron takes the fused backend", "[recogniser]") {
  torch::manual_seed(0);
  Net net;
  const int probe = GENERATE(0, 1, 2);
  for (const auto& named : kPerceptronClosures) {
    CAPTURE(named.first, probe);
    const auto loss = [&] { return named.second(net); };
    // These take the kernels, the tensor algebra, and the factors of low-rank noise.
    on_each_simd_target(
        [&] { require_as_torch_backend(net, loss, {.probe = probe_number(probe)}); });
    require_as_torch_backend(net, loss,
                             {.probe = probe_number(probe), .distribution = Distribution::kSphere});
    require_as_torch_backend(net, loss, {.probe = probe_number(probe), .rank = 2});
  }
}

TEST_CASE("A closure that is nearly a perceptron takes the torch backend", "[recogniser]") {
  torch::manual_seed(0);
  Net net;
  for (const auto& named : kNearMisses) {
    CAPTURE(named.first);
    const auto loss = [&] { return named.second(net); };
    require_as_torch_backend(net, loss, {.probe = probe_number(1)}, Backend::kTorch);
    REQUIRE_THROWS_WITH(Estimator(net, {.backend = Backend::kFused}).estimate(loss),
                        ContainsSubstring("not exactly a perceptron"));
  }
}

TEST_CASE("Objectives that show a perceptron's outputs take the fused backend", "[recogniser]") {
  torch::manual_seed(0);
  Net net;
  const auto logits = [&] { return net.logits(); };
  const auto rule = GENERATE(Rule(MeanOfSlopes{}), Rule(GaussNewton{}));
  const auto probe = probe_number(GENERATE(0, 1));
  require_as_torch_backend(net, Objective::cross_entropy(logits, net.labels),
                           {.probe = probe, .rule = rule});
  require_as_torch_backend(net, Objective::squared_error(logits, net.targets),
                           {.probe = probe, .rule = rule});
}

TEST_CASE("Frozen layers may come before a perceptron, but not after it", "[recogniser]") {
  torch::manual_seed(0);
  Net net;
  const bool before = GENERATE(true, false);
  for (const auto& parameter : (before ? net.first : net.last)->parameters()) {
    parameter.set_requires_grad(false);
  }
  require_as_torch_backend(
      net, [&] { return net.with(at::tanh); }, {}, before ? Backend::kFused : Backend::kTorch);
}

TEST_CASE("Members that split a squared error's batch each see their own targets", "[recogniser]") {
  torch::manual_seed(0);
  Net net;
  const auto probe = probe_number(GENERATE(0, 1));
  const auto slopes = [&](int64_t first, int64_t count, bool split) {
    const auto loss = [&] {
      return at::mse_loss(net.through(at::tanh, net.x.narrow(0, first, count)),
                          net.targets.narrow(0, first, count));
    };
    return Estimator(
               net,
               {.population = 3, .probe = probe, .chunk_size = 2, .rank = 1, .split_batch = split})
        .estimate(loss)
        .slopes;
  };
  const auto expected =
      torch::stack({slopes(0, 2, false)[0], slopes(2, 2, false)[1], slopes(4, 2, false)[2]});
  REQUIRE(relative_gap(slopes(0, 6, true), expected) < 1e-10);
}

TEST_CASE("A recognised closure has its side effects once", "[recogniser]") {
  torch::manual_seed(0);
  Net net;
  const auto total = torch::zeros({}, at::kDouble);
  const auto loss = [&] {
    auto value = net.entropy(net.through(at::tanh, net.x + torch::randn_like(net.x)));
    total.add_(value.detach());
    return value;
  };
  torch::manual_seed(1);
  const auto once = loss().detach();
  const auto next_random = torch::rand({1});
  total.zero_();
  torch::manual_seed(1);
  Estimator estimator(net, {.population = 4, .probe = probe_number(GENERATE(0, 1))});
  REQUIRE(estimator.estimate(loss).backend == Backend::kFused);
  REQUIRE(total.equal(once));
  REQUIRE(torch::rand({1}).equal(next_random));
}

TEST_CASE("A recognised closure is called once in a step of FG", "[recogniser]") {
  Net net;
  int calls = 0;
  const auto loss = [&] {
    ++calls;
    return net.with(at::relu);
  };
  const int64_t population = GENERATE(1, 50);
  Estimator estimator(net, {.population = population});
  estimator.estimate(loss);  // The first step also audits the closure.
  calls = 0;
  REQUIRE(estimator.estimate(loss).backend == Backend::kFused);
  REQUIRE(calls == 1);
}

TEST_CASE("A recognised closure takes the reduced draw only if that spares much", "[recogniser]") {
  torch::manual_seed(0);
  Net net(205);
  const auto loss = [&] { return at::mse_loss(net.logits(), net.targets); };
  // A member draws 5 x 200 normals fewer.
  REQUIRE_FALSE(Estimator(net, {.population = 32}).estimate(loss).reduced_draw);
  Estimator estimator(net, {.population = 33});
  REQUIRE(estimator.estimate(loss).reduced_draw);
  require_law(diagnose(estimator, loss));
  REQUIRE(check(estimator, loss).agrees());

  const auto slopes = estimator.directions()->project(backprop(loss, net.parameters()));
  REQUIRE(relative_gap(estimator.estimate(loss).slopes, slopes) < 1e-10);
}

}  // namespace fwdgrad::testing
