#include "device/cases.h"
#include "support/guesses.h"
#include "support/layered_models.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {
namespace {

using Cases = std::vector<DeviceCase>;
/// A guess has state, so each descent needs options of its own.
using MakeOptions = std::function<EstimatorOptions()>;

const Antithetic kDeviceProbe{.sigma = 0.01};

Descent sgd_descent(const std::shared_ptr<nn::Module>& module, const EstimatorOptions& options,
                    const Objective& objective) {
  const auto estimator = std::make_shared<Estimator>(*module, options);
  const auto sgd = std::make_shared<optim::SGD>(module->parameters(), 0.01);
  return {.weights = module->parameters(), .step = [module, estimator, sgd, objective, options] {
            sgd->zero_grad();
            const Estimate estimate = estimator->backward(objective);
            REQUIRE(estimate.loop_reason.empty() == options.batched);
            sgd->step();
          }};
}

DeviceCase on_mlp(const std::string& name, const MakeOptions& options, size_t waits = 0) {
  return {.name = name, .waits = kWaitsOfBackward + waits, .start = [options](at::Device device) {
            const auto problem = classifier_on(device);
            return sgd_descent(problem.mlp.ptr(), options(), problem.objective());
          }};
}

/// Adds a case for FG and one for ES.
void add_both(Cases& cases, const std::string& name, EstimatorOptions options, size_t waits = 0) {
  options.population = options.split_batch ? 3 : 12;
  cases.push_back(on_mlp("FG, " + name, [options] { return options; }, waits));
  options.probe = kDeviceProbe;
  cases.push_back(on_mlp("ES, " + name, [options] { return options; }, waits));
}

void add_backend(Cases& cases, const std::string& name, Backend backend) {
  for (const auto distribution : kDistributions) {
    add_both(cases, c10::str(name, ", distribution ", static_cast<int>(distribution)),
             {.distribution = distribution, .backend = backend});
  }
  add_both(cases, name + ", in chunks", {.backend = backend, .chunk_size = 5});
  add_both(cases, name + ", low rank", {.backend = backend, .rank = 2});
  add_both(cases, name + ", guided", {.backend = backend, .guide = Guide{.history = 3}});
  add_both(cases, name + ", projection", {.backend = backend, .rule = Projection{}}, 1);
  add_both(cases, name + ", Gauss-Newton", {.backend = backend, .rule = GaussNewton{}}, 1);
  add_both(cases, name + ", activations", {.backend = backend, .perturb = Perturb::kActivations});
  for (int probe = 1; probe < 4; ++probe) {
    for (const Rule& rule : {Rule(MeanOfSlopes{}), Rule(CentredRanks{})}) {
      cases.push_back(on_mlp(c10::str(name, ", probe ", probe, ", ", rule->name()), [=] {
        return EstimatorOptions{
            .population = 12, .probe = probe_number(probe), .backend = backend, .rule = rule};
      }));
    }
  }
}

void add_guesses(Cases& cases) {
  for (const auto& name : kGuesses) {
    cases.push_back(on_mlp(name + " guess", [name] {
      return EstimatorOptions{.population = 12, .guess = guess_named(name, 0.01)};
    }));
  }
  for (const auto& use : {GuessUse(GuessAlone{}), {AlongGuess{}}, {BestStepAlongGuess{0.1}}}) {
    cases.push_back(on_mlp(c10::str("use ", use.index(), " of a guess"), [use] {
      return EstimatorOptions{.guess = guess_named("synthetic", 0.5), .guess_use = use};
    }));
  }
  cases.push_back(on_mlp(
      "projection with a guess",
      [] {
        return EstimatorOptions{
            .population = 12, .guess = guess_named("bootstrapped", 0.1), .rule = Projection{}};
      },
      1));
  cases.push_back(on_mlp("reduced draw with a guess", [] {
    return EstimatorOptions{.population = 1000, .guess = guess_named("bootstrapped", 0.1)};
  }));
  cases.push_back(on_mlp("learned synthetic guess", [] {
    return EstimatorOptions{
        .population = 4,
        .guess = std::make_shared<LearnedSyntheticGuess>(LearnedSyntheticGuessOptions{.beta = 0.5}),
        .perturb = Perturb::kActivations};
  }));
}

void add_stock_models(Cases& cases) {
  // A GPU draws other dropout masks, and the transformer waits to compare its query with its key.
  for (const std::string name : {"convolution", "norms", "embedding", "GRU", "LSTM", "attention"}) {
    for (const auto& probe : {Probe(Dual{}), Probe(kDeviceProbe)}) {
      cases.push_back(
          {.name = c10::str(name, ", probe ", probe.index()),
           .waits = kWaitsOfBackward,
           .start = [=](at::Device device) {
             const auto model = stock_model(name, at::dtype(at::kDouble).device(device));
             return sgd_descent(model.module, {.population = 3, .probe = probe},
                                [output = model.output] { return output().sin().sum(); });
           }});
    }
  }
}

/// Closures that are recognised as perceptrons. A GPU cannot tell whether a label is ignored.
void add_perceptron_closures(Cases& cases) {
  for (const std::string loss : {"cross-entropy", "ignored labels", "squared error"}) {
    for (const auto& probe : {Probe(Dual{}), Probe(kDeviceProbe)}) {
      const auto start = [=](at::Device device) {
        const auto problem = classifier_on(device);
        const auto closure = [=] {
          const auto outputs = problem.mlp->forward(problem.inputs);
          return loss == "squared error"
                     ? (outputs - problem.inputs.slice(1, 0, 3)).square().mean()
                     : at::cross_entropy_loss(outputs, problem.labels, {}, at::Reduction::Mean,
                                              loss == "ignored labels" ? 1 : -100);
        };
        return sgd_descent(problem.mlp.ptr(),
                           {.population = 12, .probe = probe, .backend = Backend::kFused}, closure);
      };
      cases.push_back({.name = c10::str("closure with ", loss, ", probe ", probe.index()),
                       .waits = kWaitsOfBackward,
                       .start = start});
    }
  }
}

void add_offsets(Cases& cases) {
  for (const std::string name : {"tied weights", "linear layers", "convolutions"}) {
    for (const auto& probe : {Probe(Dual{}), Probe(kDeviceProbe)}) {
      for (const int64_t rank : {0, 2}) {
        // The reduced draw waits, to check the layers' inputs. ES cannot take it for tied weights.
        const bool reduces = rank == 0 && (name != "tied weights" || probe.index() == 0);
        cases.push_back(
            {.name = c10::str(name, ", probe ", probe.index(), ", rank ", rank),
             .waits = kWaitsOfBackward + (reduces ? 1 : 0),
             .start = [=](at::Device device) {
               const auto model = layered_model(name, device);
               const auto module = std::make_shared<nn::Module>();
               for (const auto& weight : model.parameters) {
                 module->register_parameter(c10::str(module->parameters().size()), weight);
               }
               return sgd_descent(module, {.population = 64, .probe = probe, .rank = rank},
                                  model.loss());
             }});
      }
    }
  }
}

/// Losses that a GPU's user writes, and that behave otherwise there than on a CPU.
void add_unusual_losses(Cases& cases) {
  const auto on_cpu = [](at::Device device) {
    const auto problem = classifier_on(device);
    const auto lean = std::make_shared<optim::LeanES>(
        *problem.mlp, 0.01, EstimatorOptions{.probe = kDeviceProbe, .rank = 1});
    return Descent{.weights = problem.mlp->parameters(),
                   .step = [=] { lean->step([&] { return problem.objective()().cpu(); }); }};
  };
  // Each of the two losses is copied there and back.
  cases.push_back({.name = "a loss on the CPU", .waits = 4, .start = on_cpu});

  const auto inner_gradient = [](at::Device device) {
    const auto problem = classifier_on(device);
    return sgd_descent(problem.mlp.ptr(), {.population = 2, .batched = false}, [=] {
      const torch::AutoGradMode with_graph(true);
      const auto x = problem.inputs.clone().requires_grad_();
      const auto outputs = problem.mlp->forward(x).sum();
      return torch::autograd::grad({outputs}, {x}, {}, {}, /*create_graph=*/true)[0].square().sum();
    });
  };
  cases.push_back(
      {.name = "a gradient inside the loss", .waits = kWaitsOfBackward, .start = inner_gradient});
}

Descent told_descent(at::Device device) {
  const auto x = torch::linspace(1, 2, 5, at::kDouble).to(device);
  const auto estimator = std::make_shared<Estimator>(
      std::vector{x}, EstimatorOptions{.population = 4, .probe = kDeviceProbe});
  return {.weights = {x}, .step = [x, estimator] {
            const auto candidates = estimator->ask();
            x.sub_(estimator->tell(candidates, candidates.dense().square().sum(1)).dense(), 0.01);
          }};
}

}  // namespace

std::vector<DeviceCase> estimator_cases() {
  Cases cases;
  add_backend(cases, "fused", Backend::kFused);
  add_backend(cases, "torch", Backend::kTorch);
  add_both(cases, "dense draw", {.reduced_draw = false});
  add_both(cases, "looped", {.backend = Backend::kTorch, .batched = false});
  add_both(cases, "split batch", {.rank = 1, .split_batch = true});
  add_both(cases, "range", {.perturb = Perturb::kRange});
  add_both(cases, "transpose", {.perturb = Perturb::kTranspose});
  add_guesses(cases);
  add_perceptron_closures(cases);
  add_stock_models(cases);
  add_offsets(cases);
  add_unusual_losses(cases);
  cases.push_back(on_mlp("simulated backend", [] {
    return EstimatorOptions{.population = 12, .backend = Backend::kSimulated};
  }));
  cases.push_back({.name = "ask and tell", .waits = kWaitsOfBackward, .start = told_descent});
  return cases;
}

}  // namespace fwdgrad::testing
