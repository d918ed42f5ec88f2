#include <ATen/record_function.h>

#include <atomic>
#include <set>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// Counts the nodes that autograd's backward pass runs, on any thread, while it lives.
class BackwardWatch {
 public:
  BackwardWatch() { count() = 0; }
  ~BackwardWatch() { at::removeCallback(handle_); }
  BackwardWatch(const BackwardWatch&) = delete;
  BackwardWatch& operator=(const BackwardWatch&) = delete;

  static std::atomic<int>& count() {
    static std::atomic<int> nodes;
    return nodes;
  }

 private:
  static std::unique_ptr<at::ObserverContext> see(const at::RecordFunction& /*node*/) {
    ++count();
    return nullptr;
  }

  at::CallbackHandle handle_ = at::addGlobalCallback(
      at::RecordFunctionCallback(see).scopes({at::RecordScope::BACKWARD_FUNCTION}));
};

}  // namespace

TEST_CASE("A named method runs autograd's backward pass only if it is an oracle", "[methods]") {
  const NamedMethod method = GENERATE(from_range(kNamedMethods));
  const Backend backend = GENERATE(Backend::kFused, Backend::kTorch);
  const bool batched = GENERATE(true, false);
  CAPTURE(method.name, backend, batched);
  const Classifier problem({9, 5, 3}, 4);
  auto options = method_options(method.name, *problem.mlp, {.population = 8});
  const bool needs_fused =
      method.perturb != Perturb::kWeights && method.perturb != Perturb::kActivations;
  options.backend = needs_fused ? Backend::kFused : backend;
  options.batched = batched;
  Estimator estimator(*problem.mlp, options);
  optim::Adam adam(problem.mlp->parameters());

  const BackwardWatch watch;
  const auto start = flat_copy(problem.mlp->parameters());
  for (int step = 0; step < 3; ++step) {
    adam.zero_grad();
    estimator.backward(problem.objective());
    adam.step();
  }
  REQUIRE_FALSE(flat_copy(problem.mlp->parameters()).equal(start));
  // The oracles show that the watch does see a backward pass.
  REQUIRE((BackwardWatch::count() == 0) == method.forward_only());
  REQUIRE((method.label.find("oracle") == std::string_view::npos) == method.forward_only());
}

TEST_CASE("LeanES and BFG on a learned guess run no backward pass", "[methods]") {
  const Classifier problem({9, 5, 3}, 4);
  const BackwardWatch watch;
  optim::LeanES(*problem.mlp, 0.1).step(problem.objective());
  optim::BFG(*problem.mlp, 0.1, method_options("bfg-learned", *problem.mlp))
      .step(problem.objective());
  REQUIRE(BackwardWatch::count() == 0);
  std::ignore = problem.estimate({.backend = Backend::kSimulated});
  REQUIRE(BackwardWatch::count() > 0);
}

TEST_CASE("A method's name and settings give its options", "[methods]") {
  const Classifier problem({9, 5, 3}, 4);
  const auto es = method_options("es-lowrank", *problem.mlp,
                                 {.population = 3, .seed = 5, .sigma = 0.1, .rank = 2});
  REQUIRE(problem.estimate(es).dense().equal(
      problem.estimate({.population = 3, .probe = Antithetic{.sigma = 0.1}, .seed = 5, .rank = 2})
          .dense()));
  const auto learned = [&] { return method_options("fg+learned", *problem.mlp).guess; };
  REQUIRE(learned() != learned());
  REQUIRE(guess_beta("fg+bias", *problem.mlp, {.population = 23}) == 0.5 / (1 + 3));
  REQUIRE(std::isfinite(guess_beta("fg+dense", {torch::ones(3)})));

  std::set<std::string_view> names;
  for (const NamedMethod& method : kNamedMethods) {
    REQUIRE(names.insert(method.name).second);
  }
  REQUIRE_THROWS_WITH(method_options("FG", *problem.mlp), ContainsSubstring("are fg, es, fg+"));
  REQUIRE_THROWS_WITH(method_options("es-lowrank", *problem.mlp, {.rank = 0}),
                      ContainsSubstring("at least 1"));
}

}  // namespace fwdgrad::testing
