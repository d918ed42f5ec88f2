// A seed must go on giving the estimates that it gave in earlier releases, to rounding. The hidden
// test writes them to the working folder. Run it from a release, and keep the older files.
#include <map>
#include <string>

#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

using Recorded = std::map<std::string, at::Tensor>;

/// Irregular values that depend on no random number generator.
at::Tensor ripples(at::IntArrayRef shape) {
  return torch::arange(c10::multiply_integers(shape), at::kDouble).square().sin().view(shape);
}

/// A perceptron of 68 weights in 8 units, and a batch that is small enough for the reduced draw.
struct FixedClassifier {
  Mlp mlp{{.sizes = {9, 5, 3}, .seed = 1}};
  at::Tensor inputs = ripples({4, 9});
  at::Tensor labels = torch::tensor({0, 2, 1, 2}, at::kLong);

  FixedClassifier() { mlp->to(at::kDouble); }

  [[nodiscard]] Objective objective() const { return mlp->cross_entropy(inputs, labels); }
};

/// Joins all that three steps give, so that whatever is learned from a step shows too.
at::Tensor three_steps(const std::function<Estimate()>& step) {
  std::vector<at::Tensor> values;
  for (int i = 0; i < 3; ++i) {
    const Estimate estimate = step();
    values.insert(values.end(), {estimate.dense(), estimate.loss, estimate.slopes});
  }
  return flat_copy(values);
}

void record_on_both_backends(Recorded& recorded, const std::string& name,
                             const std::function<EstimatorOptions()>& make_options) {
  for (const bool fused : {true, false}) {
    auto options = make_options();
    options.backend = fused ? Backend::kFused : Backend::kTorch;
    const bool needs_fused = options.perturb == Perturb::kRange ||
                             options.perturb == Perturb::kTranspose || options.split_batch;
    if (fused || !needs_fused) {
      const FixedClassifier problem;
      Estimator estimator(*problem.mlp, options);
      recorded[name + (fused ? ", fused" : ", torch")] =
          three_steps([&] { return estimator.estimate(problem.objective()); });
    }
  }
}

void record_named_methods(Recorded& recorded) {
  const FixedClassifier problem;
  for (const NamedMethod& method : kNamedMethods) {
    record_on_both_backends(recorded, std::string(method.name), [&] {
      return method_options(method.name, *problem.mlp, {.population = 8, .seed = 7, .sigma = 0.01});
    });
  }
}

/// The options that no named method sets.
void record_other_options(Recorded& recorded) {
  const Antithetic pair{.sigma = 0.01};
  const auto record = [&](const std::string& name, EstimatorOptions options, bool guess = false) {
    options.population = 4;
    record_on_both_backends(recorded, name, [&] {
      options.guess = guess ? guess_named("bootstrapped", 0.1) : nullptr;
      return options;
    });
  };
  record("signs", {.distribution = Distribution::kRademacher});
  record("orthogonal", {.distribution = Distribution::kOrthogonal});
  record("one-sided ranks", {.probe = OneSided{.sigma = 0.01}, .rule = CentredRanks{}});
  record("antithetic ranks", {.probe = pair, .rule = CentredRanks{}, .rank = 2});
  record("plain", {.probe = Plain{.sigma = 0.01}});
  record("split batch", {.probe = pair, .rank = 1, .split_batch = true});
  record("unbiased guide", {.guide = Guide{.history = 2, .unbiased = true}});
  record("guided low rank", {.rank = 1, .guide = Guide{}});
  record("guided Gauss-Newton", {.rule = GaussNewton{}, .guide = Guide{}});
  record("projection with a guess", {.rule = Projection{}}, /*guess=*/true);
  record("low rank with a guess", {.rank = 1}, /*guess=*/true);
  record("best step", {.guess_use = BestStepAlongGuess{}}, /*guess=*/true);
}

void record_other_callers(Recorded& recorded) {
  const FixedClassifier problem;
  const EstimatorOptions options{.population = 4, .probe = Antithetic{.sigma = 0.01}};
  Estimator asker(*problem.mlp, options);
  recorded["ask and tell"] = three_steps([&] {
    const auto candidates = asker.ask();
    return asker.tell(candidates, candidates.dense().pow(4).sum(1));
  });

  const auto x = ripples({2, 5});
  Estimator problems({x}, {.population = 3, .problem_dims = 1, .guide = Guide{}});
  recorded["independent problems"] =
      three_steps([&] { return problems.estimate([&] { return x.pow(4).sum(1); }); });

  optim::LeanES lean(*problem.mlp, 0.1, options);
  recorded["lean steps"] = three_steps([&] {
    Estimate estimate = lean.descend(problem.objective());
    estimate.gradients = problem.mlp->parameters();
    return estimate;
  });
}

Recorded todays_estimates() {
  Recorded recorded;
  record_named_methods(recorded);
  record_other_options(recorded);
  record_other_callers(recorded);
  return recorded;
}

}  // namespace

TEST_CASE("Write the released estimates", "[.]") {
  torch::serialize::OutputArchive archive;
  for (const auto& [name, values] : todays_estimates()) {
    archive.write(name, values, /*is_buffer=*/true);
  }
  archive.save_to("estimates.pt");
}

TEST_CASE("Every method gives the estimates that it gave in release 0.1", "[released]") {
  torch::serialize::InputArchive archive;
  archive.load_from(FWDGRAD_TESTS "/released/0.1.0/estimates.pt");
  const auto today = todays_estimates();
  REQUIRE(archive.keys().size() == 67);
  for (const auto& name : archive.keys()) {
    CAPTURE(name);
    at::Tensor released;
    archive.read(name, released, /*is_buffer=*/true);
    // The best step divides a second difference by 1e-4, and Gauss-Newton solves a system.
    REQUIRE(relative_gap(today.at(name), released) < 1e-9);
  }
}

}  // namespace fwdgrad::testing
