#include "device/cases.h"
#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

/// What a step may refer to. It lives as long as the step.
struct Bench {
  explicit Bench(at::Device device)
      : problem(classifier_on(device)), tuned(torch::ones({2}, problem.inputs.options())) {}

  Classifier problem;
  /// The perceptron has six tensors.
  std::vector<at::Tensor> weights = problem.mlp->parameters();
  at::Tensor tuned;
  Objective loss = problem.objective();
  Objective joint_loss = [this] { return loss() + tuned.square().sum(); };
  Estimator estimator{*problem.mlp, {.population = 12}};
  optim::SGD sgd{weights, 0.01};
};

using Step = std::function<void()>;

DeviceCase on_bench(const std::string& name, size_t waits,
                    const std::function<Step(Bench&)>& make_step) {
  return {.name = name, .waits = waits, .start = [make_step](at::Device device) {
            const auto bench = std::make_shared<Bench>(device);
            auto weights = bench->weights;
            weights.push_back(bench->tuned);
            return Descent{.weights = weights,
                           .step = [bench, step = make_step(*bench)] { step(); }};
          }};
}

template <typename Optimizer>
Step fed_by_estimator(Bench& bench) {
  return [&bench, optimizer = std::make_shared<Optimizer>(bench.weights, 0.01)] {
    optimizer->zero_grad();
    bench.estimator.backward(bench.loss);
    optimizer->step();
  };
}

/// The step of an optimiser that takes the loss itself.
template <typename Optimizer, typename... Arguments>
Step descending(const Objective& loss, Arguments&&... arguments) {
  return [loss, optimizer = std::make_shared<Optimizer>(std::forward<Arguments>(arguments)...)] {
    optimizer->descend(loss);
  };
}

Step joint_step(Bench& bench, double train_probability, const optim::GradientFeed& feed) {
  // Three radii.
  const optim::JointDescentOptions options{
      .train_probability = train_probability, .min_radius = 0.25, .cache_loss = false};
  return descending<optim::JointDescent>(bench.joint_loss, bench.sgd, std::vector{bench.tuned},
                                         options, feed);
}

Step tuner_step(Bench& bench, const optim::LookAheadOptions& options) {
  const auto tuner = std::make_shared<optim::LookAheadTuner>(
      *bench.problem.mlp, bench.sgd, Hyperparameters{}, options, bench.estimator);
  return [&bench, tuner] {
    const auto draw = [&](uint64_t /*seed*/) { return bench.loss; };
    tuner->step(draw, draw);
  };
}

Step persistent_step(Bench& bench, UnrollVariant variant) {
  const auto es = std::make_shared<PersistentES>(
      Estimator(*bench.problem.mlp, {.population = 4,
                                     .probe = Antithetic{.sigma = 0.01},
                                     .noise = std::make_shared<ScaledNoise>()}),
      UnrollOptions{.windows = 2,
                    .start = [&bench] { return UnrollState{bench.tuned}; },
                    .variant = variant});
  return [&bench, es] {
    bench.sgd.zero_grad();
    es->backward([&](const UnrollState& state) {
      const auto next = state[0] * bench.loss();
      return UnrollResult{.state = {next}, .loss = next.mean()};
    });
    bench.sgd.step();
  };
}

/// Two problems, each with its own rate, and two tensors.
DeviceCase with_rates(const std::string& name, bool rates_on_device) {
  return {.name = name, .waits = rates_on_device ? 1U : 2U, .start = [=](at::Device device) {
            const auto x = torch::linspace(1, 2, 12, at::kDouble).view({2, 6}).to(device);
            const std::vector weights{x, x.flip(1)};
            const auto rates = torch::tensor({0.01, 0.1}).to(rates_on_device ? device : at::kCPU);
            const auto adam = std::make_shared<optim::Adam>(weights, 1);
            const auto estimator = std::make_shared<Estimator>(
                weights, EstimatorOptions{.population = 3, .problem_dims = 1});
            return Descent{.weights = weights, .step = [=] {
                             adam->zero_grad();
                             estimator->backward([&] { return (x * weights[1]).square().sum(1); });
                             optim::step_with_learning_rates(*adam, rates);
                           }};
          }};
}

}  // namespace

std::vector<DeviceCase> optimizer_cases() {
  constexpr double kNever = 1e-9;
  constexpr double kAlways = 1 - kNever;
  return {
      on_bench("Momentum", 1, fed_by_estimator<optim::Momentum>),
      on_bench("Adam", 1, fed_by_estimator<optim::Adam>),
      on_bench("BFG", 1,
               [](Bench& bench) {
                 return descending<optim::BFG>(
                     bench.loss, bench.weights, 0.01,
                     EstimatorOptions{.population = 4, .guess = guess_named("bootstrapped", 0.1)});
               }),
      on_bench("LeanES", 0,
               [](Bench& bench) {
                 return descending<optim::LeanES>(
                     bench.loss, bench.weights, 0.01,
                     EstimatorOptions{.population = 4, .probe = Antithetic{.sigma = 0.01}});
               }),
      on_bench("LeanES on activations", 0,
               [](Bench& bench) {
                 return descending<optim::LeanES>(bench.loss, bench.weights, 0.01,
                                                  EstimatorOptions{.population = 2,
                                                                   .perturb = Perturb::kActivations,
                                                                   .credit = OwnCredit{},
                                                                   .whitening = 1,
                                                                   .normalise = true});
               }),
      // Four losses, their copy to the device, and `tell`.
      on_bench("SNES", 6,
               [](Bench& bench) {
                 return descending<optim::SNES>(bench.loss, bench.weights,
                                                optim::SNESOptions{.sigma = 0.01, .population = 4});
               }),
      on_bench("PGPE's noise with the best pairs", 1,
               [](Bench& bench) -> Step {
                 bench.estimator =
                     Estimator(*bench.problem.mlp, {.population = 4,
                                                    .probe = Antithetic{.sigma = 0.01},
                                                    .rule = BestPairs(2),
                                                    .noise = std::make_shared<PGPENoise>()});
                 return fed_by_estimator<optim::SGD>(bench);
               }),
      on_bench("noise-reuse ES", 4,
               [](Bench& bench) { return persistent_step(bench, UnrollVariant::kNoiseReuse); }),
      on_bench("PES", 4,
               [](Bench& bench) { return persistent_step(bench, UnrollVariant::kPersistent); }),
      with_rates("rates on the device", true), with_rates("rates on the CPU", false),

      // The loss, the gradients and the new weights, and the estimate or backprop's loss.
      on_bench("Joint Descent, training by FG", 4,
               [](Bench& bench) { return joint_step(bench, kAlways, bench.estimator); }),
      on_bench("Joint Descent, training by backprop", 4,
               [](Bench& bench) { return joint_step(bench, kAlways, {}); }),
      on_bench("look-ahead tuner, training", 4,
               [](Bench& bench) {
                 return tuner_step(
                     bench, {.coarse_rounds = 0, .fine_rounds = 0, .train_probability = kAlways});
               }),
      // For each of three candidates, two training steps and a validation.
      on_bench("look-ahead tuner, a round", 27,
               [](Bench& bench) {
                 return tuner_step(bench, {.look_ahead_steps = 2,
                                           .coarse_rounds = 0,
                                           .fine_rounds = 0,
                                           .train_probability = kNever});
               }),
      // One tensor, and four losses.
      on_bench("Joint Descent, tuning", 5,
               [](Bench& bench) { return joint_step(bench, kNever, {}); }),
      // Four losses, and the tensor.
      on_bench("GLDSearch", 5,
               [](Bench& bench) {
                 return descending<optim::GLDSearch>(bench.joint_loss, std::vector{bench.tuned},
                                                     optim::GLDSearchOptions{.min_radius = 0.25});
               }),
      // As that, with eight losses.
      on_bench("GLDFast", 9,
               [](Bench& bench) {
                 return descending<optim::GLDFast>(bench.joint_loss, std::vector{bench.tuned},
                                                   optim::GLDFastOptions{.condition_number = 2});
               }),
      // Seven tensors, six gradients, the estimate and a loss.
      on_bench("accelerated Joint Descent", 15, [](Bench& bench) {
        return descending<optim::AcceleratedJointDescent>(
            bench.joint_loss, bench.weights, std::vector{bench.tuned},
            optim::AcceleratedJointDescentOptions{.strong_convexity = 1, .smoothness = 4},
            bench.estimator);
      })};
}

}  // namespace fwdgrad::testing
