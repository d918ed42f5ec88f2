// Writes what C++ gets from fixed seeds to standard output, in the format of torch.save.
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <iostream>

#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/estimator/method_options.h"
#include "fwdgrad/guesses/bootstrapped.h"
#include "fwdgrad/objectives/mlp.h"
#include "fwdgrad/optim/bfg.h"
#include "fwdgrad/optim/lean_es.h"
#include "fwdgrad/optim/momentum.h"

namespace {

fwdgrad::Mlp network() { return fwdgrad::Mlp({.sizes = {6, 5, 3}, .seed = 1}); }

c10::Dict<std::string, at::Tensor> results() {
  using namespace fwdgrad;
  const auto inputs = at::arange(48, at::kFloat).sin().view({8, 6});
  const auto labels = at::arange(8, at::kLong).remainder(3);
  c10::Dict<std::string, at::Tensor> found;
  for (const NamedMethod& method : kNamedMethods) {
    const Mlp mlp = network();
    Estimator estimator(*mlp, method_options(method.name, *mlp, {.population = 4, .seed = 7}));
    estimator.estimate(mlp->cross_entropy(inputs, labels));
    found.insert(std::string(method.name),
                 estimator.estimate(mlp->cross_entropy(inputs, labels)).dense());
  }

  const auto train = [&](const char* name, const auto& make_step) {
    const Mlp mlp = network();
    const auto step = make_step(*mlp);
    for (int i = 0; i < 3; ++i) {
      step([&] { return mlp->forward(inputs).square().mean(); });
    }
    found.insert(name, fwdgrad::detail::flatten_and_join(mlp->parameters()).detach());
  };
  train("LeanES", [](const MlpImpl& mlp) {
    return
        [lean = std::make_shared<optim::LeanES>(mlp, optim::LeanESOptions(0.01).weight_decay(0.1),
                                                EstimatorOptions{.population = 2, .seed = 7})](
            const Objective& loss) { lean->descend(loss); };
  });
  train("BFG", [](const MlpImpl& mlp) {
    const EstimatorOptions options{.seed = 7, .guess = std::make_shared<BootstrappedGuess>(0.5)};
    return [bfg = std::make_shared<optim::BFG>(mlp, 0.1, options)](const Objective& loss) {
      bfg->descend(loss);
    };
  });
  train("Momentum", [](const MlpImpl& mlp) {
    return [estimator = std::make_shared<Estimator>(mlp, EstimatorOptions{.population = 4}),
            momentum =
                std::make_shared<optim::Momentum>(mlp.parameters(), 0.1)](const Objective& loss) {
      momentum->zero_grad();
      estimator->backward(loss);
      momentum->step();
    };
  });
  return found;
}

}  // namespace

int main() try {
  at::set_num_threads(1);
  const auto bytes = torch::jit::pickle_save(results());
  std::cout.write(bytes.data(), std::ssize(bytes));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
