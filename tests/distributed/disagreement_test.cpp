#include "fwdgrad/distributed/mpi.h"
#include "support/own_parts.h"

namespace fwdgrad::testing {

TEST_CASE("Ranks that disagree are all told in what, and can go on", "[mpi]") {
  const auto world = mpi_world();
  if (world->size() == 1) {
    SKIP("it takes two ranks");
  }
  const int odd = world->rank() == 1 ? 1 : 0;
  const EstimatorOptions usual{.population = 4, .sharding = {.communicator = world}};
  const Classifier problem({4, 3, 2}, 5);
  const auto refused = [&](const EstimatorOptions& options, const Objective& objective,
                           const char* cause) {
    Estimator estimator(*problem.mlp, options);
    REQUIRE_THROWS_WITH(estimator.backward(objective), ContainsSubstring(cause));
    REQUIRE(estimator.step() == 0);
    REQUIRE_FALSE(problem.mlp->parameters().front().grad().defined());
  };
  const auto with = [&](const auto& change) {
    EstimatorOptions options = usual;
    change(options);
    return options;
  };
  const auto objective = problem.objective();

  refused(with([&](auto& options) { options.population += odd; }), objective,
          "rank 1 differs from rank 0 in its options");
  refused(with([&](auto& options) { options.sharding.exchange = static_cast<Exchange>(odd); }),
          objective, "its options");
  refused(with([&](auto& options) { options.seed = odd; }), objective, "its seed or its step");
  refused(with([&](auto& options) {
            options.backend = Backend::kSimulated;
            options.seed = odd;
          }),
          objective, "its seed or its step");
  refused(with([&](auto& options) { options.rank = odd; }), objective, "its options");
  refused(with([&](auto& options) {
            options.noise = odd == 1 ? std::make_shared<GrowingScales>() : nullptr;
          }),
          objective, "its options");
  refused(with([&](auto& options) { options.noise = std::make_shared<GrowingScales>(1 + odd); }),
          objective, "its noise");
  refused(with([&](auto& options) { options.guide = Guide{.scale = 1.0 + odd}; }), objective,
          "its guide");
  refused(with([&](auto& options) { options.rule = GaussNewton{.damping = 1.0 + odd}; }), objective,
          "its rule");
  refused(with([&](auto& options) {
            options.probe = Antithetic{};
            options.rule = std::make_shared<Standardised>(1 + odd);
          }),
          objective, "its rule");
  refused(usual, problem.mlp->cross_entropy(problem.inputs + odd, problem.labels), "its batch");
  refused(usual, [&] { return objective() * (1 + odd); }, "different losses");
  {
    const Threads threads(1 + odd);
    refused(usual, objective, "its number of threads");
  }

  // The generators may differ as long as the loss does not draw from them.
  torch::manual_seed(odd);
  Estimator estimator(*problem.mlp, usual);
  REQUIRE(estimator.estimate([&] { return objective(); }).failures() == 0);
  refused(usual, [&] { return torch::dropout(objective(), 0.5, true); }, "torch::manual_seed");

  const auto noise = std::make_shared<GuidedNoise>(Guide{.from_estimates = false});
  Estimator guided(*problem.mlp, with([&](auto& options) { options.noise = noise; }));
  noise->add_surrogate(flat_copy(problem.mlp->parameters()) + odd);
  REQUIRE_THROWS_WITH(guided.estimate(objective), ContainsSubstring("its guide"));

  problem.mlp->parameters().front().detach()[1][2].add_(1e-15 * odd);
  refused(usual, objective, "its weights");
}

TEST_CASE("A loss that throws on one rank throws on all, and the step can be repeated", "[mpi]") {
  const auto world = mpi_world();
  const int64_t last = world->size() - 1;
  const Classifier problem({4, 3, 2}, 5);
  // With activations, the loss first runs to find the layers, before any member is measured.
  const auto perturb = GENERATE(Perturb::kWeights, Perturb::kActivations);
  Estimator estimator(*problem.mlp,
                      {.population = 4, .perturb = perturb, .sharding = {.communicator = world}});
  const auto faulty = [&] {
    return world->rank() == last ? throw std::runtime_error("no luck") : problem.objective()();
  };
  REQUIRE_THROWS_WITH(estimator.estimate(faulty),
                      world->rank() == last ? "no luck" : c10::str("rank ", last, ": no luck"));
  require_same_estimate(estimator.estimate(problem.objective()),
                        problem.estimate({.population = 4, .perturb = perturb}), 1e-12);
}

TEST_CASE("Ask and tell refuse to be sharded", "[mpi]") {
  const Estimator estimator({torch::ones(3)},
                            {.probe = Antithetic{}, .sharding = {.communicator = mpi_world()}});
  REQUIRE_THROWS_WITH(estimator.ask(), ContainsSubstring("leave `sharding` unset"));
}

}  // namespace fwdgrad::testing
