#include <sstream>

#include "support/guesses.h"
#include "support/own_parts.h"

namespace fwdgrad::testing {
namespace {

/// Keeps the last feedback, and draws standard noise.
class Listener : public LearningNoise {
 public:
  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override {
    return draw_standard(context);
  }
  void update(const NoiseFeedback& feedback) override { heard.push_back(feedback); }
  [[nodiscard]] std::vector<at::Tensor> state() const override { return {}; }
  void set_state(std::vector<at::Tensor> /*state*/) override {}

  std::vector<NoiseFeedback> heard;
};

/// Learns, and then asks for the losses, which `Dual` does not give.
class NeedsLosses : public AdaptiveScales {
 public:
  void update(const NoiseFeedback& feedback) override {
    AdaptiveScales::update(feedback);
    std::ignore = feedback.readings.losses();
  }
};

void reload(const Estimator& from, Estimator& into) {
  std::stringstream file;
  torch::save(from, file);
  torch::load(into, file);
}

}  // namespace

TEST_CASE("A user's noise gives the formula's estimate, fused, batched and looped", "[own]") {
  const Classifier problem({4, 5, 3}, 6, Activation::kTanh);
  const auto noise = std::make_shared<GrowingScales>();
  const EstimatorOptions options{.population = 7,
                                 .backend = GENERATE(Backend::kFused, Backend::kTorch),
                                 .batched = GENERATE(true, false),
                                 .chunk_size = GENERATE(0, 3),
                                 .noise = noise};
  const auto standard = Estimator(*problem.mlp, {.population = 7}).directions();
  const Layout& layout = standard->layout();
  const auto scales = layout.join(noise->times_scales(1)(layout.split(torch::ones(43))));
  const auto e = standard->dense() * scales;
  const auto g = backprop(problem.objective(), problem.mlp->parameters());

  const Estimate estimate = problem.estimate(options);
  REQUIRE(relative_gap(estimate.slopes, e.mv(g)) < 1e-12);
  REQUIRE(relative_gap(estimate.dense(), e.t().mv(e.mv(g)) / 7 / scales.square()) < 1e-12);
  REQUIRE(estimate.looped() == (options.backend == Backend::kTorch && !options.batched));
  REQUIRE(relative_gap(Estimator(*problem.mlp, options).directions()->dense(), e) < 1e-15);
}

TEST_CASE("A user's noise is diagnosed, on weights, on activations and with a guess", "[own]") {
  const Classifier problem({4, 5, 3}, 6, Activation::kTanh);
  EstimatorOptions options{.population = 8,
                           .backend = GENERATE(Backend::kFused, Backend::kTorch),
                           .noise = std::make_shared<GrowingScales>()};
  const int kind = GENERATE(0, 1, 2);
  options.perturb = kind == 1 ? Perturb::kActivations : Perturb::kWeights;
  options.guess = kind == 2 ? fixed_guess(torch::linspace(-0.1, 0.2, 43)) : nullptr;
  REQUIRE(is_unbiased(options));
  const auto found =
      diagnose(Estimator(*problem.mlp, options), problem.objective(), {.samples = 400});
  CAPTURE(kind, found);
  // Without the noise's correction, the gain would be above 2.
  REQUIRE_THAT(found.gain.value, WithinAbs(1, 5 * found.gain.standard_error));
  REQUIRE(found.gain.standard_error < 0.1);
  REQUIRE(found.squared_bias.value < 5 * found.squared_bias.standard_error);
  REQUIRE_FALSE(found.predicted_variance);
}

TEST_CASE("A noise's traits decide bias, prediction and the fast paths", "[own]") {
  const Classifier problem({30, 20, 3}, 4);
  const auto standard = [](const DrawContext& context) { return draw_standard(context); };
  const EstimatorOptions silent{.population = 20, .noise = std::make_shared<NoiseFrom>(standard)};
  EstimatorOptions declared = silent;
  declared.noise = std::make_shared<NoiseFrom>(
      standard, NoiseTraits{.unbiased = true, .distribution = Distribution::kGaussian});
  REQUIRE_FALSE(is_unbiased(silent));
  REQUIRE(is_unbiased(declared));
  REQUIRE(problem.estimate(declared).dense().equal(problem.estimate({.population = 20}).dense()));
  REQUIRE(problem.estimate(declared).reduced_draw);
  require_law(diagnose(Estimator(*problem.mlp, declared), problem.objective(), {.samples = 400}));
  declared.rule = Projection{};
  REQUIRE_FALSE(is_unbiased(declared));
}

TEST_CASE("A noise that learns is told each step, and nothing of a diagnosis", "[own]") {
  // These shapes would take the reduced draw, whose directions the noise could not see.
  const Classifier problem({30, 20, 3}, 4);
  const auto noise = std::make_shared<Listener>();
  Estimator estimator(*problem.mlp, {.population = 20,
                                     .probe = Antithetic{},
                                     .rule = GENERATE(Rule(MeanOfSlopes{}), Rule(CentredRanks{})),
                                     .noise = noise});
  diagnose(estimator, problem.objective(), {.samples = 10});
  REQUIRE_THROWS(estimator.estimate([]() -> at::Tensor { throw std::runtime_error("no luck"); }));
  REQUIRE(noise->heard.empty());

  const Estimate estimate = estimator.estimate(problem.objective());
  REQUIRE_FALSE(estimate.reduced_draw);
  const auto& [readings, coefficients, heard] = noise->heard.at(0);
  REQUIRE(readings.slopes().equal(estimate.slopes));
  REQUIRE(relative_gap(readings.slopes_of(readings.losses()), estimate.slopes) < 1e-9);
  REQUIRE(heard.equal(estimate.dense()));
  REQUIRE(relative_gap(readings.directions().combine(coefficients), heard) < 1e-12);

  const auto candidates = estimator.ask();
  estimator.tell(candidates, candidates.dense().square().sum(1));
  REQUIRE(noise->heard.size() == 2);
}

TEST_CASE("An update that throws leaves the noise, the guess and the buffers alone", "[own]") {
  nn::BatchNorm1d norm(2);
  const auto noise = std::make_shared<NeedsLosses>();
  const auto guess = guess_named("bootstrapped", 0.5);
  Estimator estimator(*norm, {.guess = guess, .noise = noise});
  REQUIRE_THROWS_WITH(estimator.estimate([&] { return norm(torch::eye(2)).exp().sum(); }),
                      ContainsSubstring("Use an ES probe"));
  REQUIRE_FALSE(noise->state().front().defined());
  REQUIRE(guess->predict({.position = torch::ones(4), .loss_at = {}}).equal(torch::zeros(4)));
  REQUIRE(norm->num_batches_tracked.item<int64_t>() == 0);
}

TEST_CASE("A noise that learns is saved, and resumes bit for bit", "[own][resume]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto make = [&](uint64_t seed) {
    return Estimator(*problem.mlp, {.population = 4,
                                    .probe = Antithetic{},
                                    .seed = seed,
                                    .rule = std::make_shared<Standardised>(),
                                    .noise = std::make_shared<AdaptiveScales>()});
  };
  Estimator original = make(1);
  const int steps = GENERATE(0, 3);
  for (int step = 0; step < steps; ++step) {
    original.estimate(problem.objective());
  }
  Estimator resumed = make(2);
  resumed.estimate(problem.objective());
  reload(original, resumed);
  Estimator forgetful = make(1);
  forgetful.set_step(steps);
  const auto next = original.estimate(problem.objective()).dense();
  REQUIRE(resumed.estimate(problem.objective()).dense().equal(next));
  REQUIRE(forgetful.estimate(problem.objective()).dense().equal(next) == (steps == 0));
}

TEST_CASE("A file for another noise is refused, and changes nothing", "[own][resume]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto used = [&](EstimatorOptions options, uint64_t seed = 0) {
    options.seed = seed;
    Estimator estimator(*problem.mlp, options);
    estimator.estimate(problem.objective());
    return estimator;
  };
  const auto noise = std::make_shared<AdaptiveScales>();
  Estimator adaptive = used({.guess = guess_named("bias", 0.1), .noise = noise});
  const auto before = noise->state().front().clone();
  REQUIRE_THROWS_WITH(reload(used({.guess = guess_named("bias", 0.1)}), adaptive),
                      ContainsSubstring("no state of that noise"));
  const Estimator other_guess =
      used({.guess = guess_named("dense", 0.1), .noise = std::make_shared<AdaptiveScales>()}, 1);
  REQUIRE_THROWS_WITH(reload(other_guess, adaptive), ContainsSubstring("(dense)"));
  REQUIRE(noise->state().front().equal(before));

  const Estimator learned = used({.noise = std::make_shared<AdaptiveScales>()});
  Estimator plain = used({});
  Estimator guided = used({.guide = Guide{}});
  REQUIRE_THROWS_WITH(reload(learned, plain), ContainsSubstring("AdaptiveScales"));
  REQUIRE_THROWS_WITH(reload(learned, guided), ContainsSubstring("AdaptiveScales"));
  REQUIRE_NOTHROW(reload(plain, guided));
}

TEST_CASE("A faulty noise is refused with the cause", "[own]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto refused = [&](const NoiseFrom::Draw& draw, const char* cause,
                           NoiseTraits traits = {}) {
    Estimator estimator(*problem.mlp,
                        {.population = 3, .noise = std::make_shared<NoiseFrom>(draw, traits)});
    estimator.set_step(5);
    REQUIRE_THROWS_WITH(estimator.estimate(problem.objective()), ContainsSubstring(cause));
  };
  const auto each = [](const std::function<at::Tensor(const at::Tensor&)>& change) {
    return [=](const DrawContext& context) {
      return transformed(draw_standard(context), [=](std::vector<at::Tensor> tensors) {
        std::ranges::transform(tensors, tensors.begin(), change);
        return tensors;
      });
    };
  };
  refused([](const DrawContext&) { return nullptr; }, "must return directions");
  refused([](const DrawContext& context) { return draw_standard({.layout = context.layout}); },
          "population, 3");
  refused(each([](const at::Tensor& noise) { return noise[0]; }), "floats of shape [2, 5, 4]");
  refused(each([](const at::Tensor& noise) { return torch::randn_like(noise); }), "drawn again");
  refused(each([](const at::Tensor& noise) { return noise - noise.mean(0); }), "drawn again");
  refused(each([](const at::Tensor& noise) { return 2 * noise; }), "name a distribution",
          {.distribution = Distribution::kGaussian});
  REQUIRE_THROWS_WITH(problem.estimate({.rank = 1, .noise = std::make_shared<GrowingScales>()}),
                      ContainsSubstring("leave those unset"));
}

TEST_CASE("A forked context gives independent noise", "[own]") {
  const DrawContext context{.layout = Layout::of({torch::zeros(10'000)}), .key = 3};
  const auto noise = [](const DrawContext& from) { return draw_standard(from)->dense()[0]; };
  REQUIRE(noise(context.fork(0)).equal(noise(context.fork(0))));
  // The mean of 10,000 products of independent normals has a standard error of 0.01.
  for (const auto& other : {context, context.fork(1)}) {
    REQUIRE((noise(context.fork(0)) * noise(other)).mean().abs().item<double>() < 0.05);
  }
}

}  // namespace fwdgrad::testing
