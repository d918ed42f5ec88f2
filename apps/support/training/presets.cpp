#include "apps/support/training/presets.h"

#include <algorithm>
#include <string>

#include "fwdgrad/optim/adam.h"
#include "fwdgrad/optim/momentum.h"
#include "fwdgrad/optim/sgd.h"

namespace fwdgrad::apps {
namespace {

MethodSettings settings_of(const Protocol& protocol, const Run& run, uint64_t seed) {
  return {.population = std::max<int64_t>(run.population, 1),
          .seed = seed,
          .sigma = protocol.sigma,
          .distribution = protocol.distribution,
          .rank = protocol.rank,
          .damping = protocol.damping,
          .guess_beta = protocol.guess_beta};
}

}  // namespace

double guess_beta_for(const Protocol& protocol, const Run& run, ModelSize size) {
  return traits(run.method).has_guess
             ? guess_beta(name_of(run.method), size, settings_of(protocol, run, 0))
             : 0;
}

EstimatorOptions estimator_options(const Protocol& protocol, const Run& run, ModelSize size,
                                   uint64_t seed) {
  auto options = method_options(name_of(run.method), size, settings_of(protocol, run, seed));
  options.backend = protocol.backend;
  return options;
}

Table method_table() {
  Table table{{"method", "unbiased", "true gradient", "what it is"}};
  for (size_t i = 0; i < names(Method{}).size(); ++i) {
    const auto& method = traits(static_cast<Method>(i));
    // The model's size has no bearing on bias.
    const bool unbiased = static_cast<Method>(i) == Method::kBackprop ||
                          is_unbiased(method_options(method.name, ModelSize(1, 1)));
    const char* yes = method.slopes == Slopes::kAntithetic ? "yes, as sigma -> 0" : "yes";
    table.push_back({std::string(method.name), unbiased ? yes : "no",
                     method.true_gradient ? "yes" : "no", std::string(method.summary)});
  }
  return table;
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(OptimizerKind kind,
                                                        std::vector<at::Tensor> parameters,
                                                        double learning_rate, double beta) {
  if (kind == OptimizerKind::kMomentum) {
    return std::make_unique<optim::Momentum>(std::move(parameters),
                                             optim::MomentumOptions(learning_rate).beta(beta));
  }
  if (kind == OptimizerKind::kAdam) {
    return std::make_unique<optim::Adam>(std::move(parameters), learning_rate);
  }
  return std::make_unique<optim::SGD>(std::move(parameters), learning_rate);
}

}  // namespace fwdgrad::apps
