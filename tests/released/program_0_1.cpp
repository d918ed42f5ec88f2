// A program as a user of release 0.1 could have written it. It includes every header that was
// installed then, names every public class and function, and sets every option in the order that it
// had. It must go on compiling and working, so do not adapt it to a later release.
#include "fwdgrad/core/activation.h"
#include "fwdgrad/core/archive.h"
#include "fwdgrad/core/communicator.h"
#include "fwdgrad/core/directions.h"
#include "fwdgrad/core/guess.h"
#include "fwdgrad/core/layout.h"
#include "fwdgrad/core/objective.h"
#include "fwdgrad/core/perturb.h"
#include "fwdgrad/core/probe.h"
#include "fwdgrad/core/rule.h"
#include "fwdgrad/core/sharding.h"
#include "fwdgrad/diagnostics/diagnose.h"
#include "fwdgrad/diagnostics/measured.h"
#include "fwdgrad/diagnostics/spherical_trial.h"
#include "fwdgrad/distributed/mpi.h"
#include "fwdgrad/estimator/candidates.h"
#include "fwdgrad/estimator/estimate.h"
#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/estimator/guess_use.h"
#include "fwdgrad/estimator/options.h"
#include "fwdgrad/fwdgrad.h"
#include "fwdgrad/guesses/bootstrapped.h"
#include "fwdgrad/guesses/learned.h"
#include "fwdgrad/guesses/learned_synthetic.h"
#include "fwdgrad/guesses/stored.h"
#include "fwdgrad/guesses/synthetic.h"
#include "fwdgrad/joint/accelerated.h"
#include "fwdgrad/joint/block.h"
#include "fwdgrad/joint/closure_optimizer.h"
#include "fwdgrad/joint/evaluations.h"
#include "fwdgrad/joint/gradient_feed.h"
#include "fwdgrad/joint/gradientless.h"
#include "fwdgrad/joint/hyperparameters.h"
#include "fwdgrad/joint/joint.h"
#include "fwdgrad/joint/joint_descent.h"
#include "fwdgrad/joint/look_ahead.h"
#include "fwdgrad/joint/look_ahead_options.h"
#include "fwdgrad/joint/radial_search.h"
#include "fwdgrad/joint/training_step.h"
#include "fwdgrad/objectives/mlp.h"
#include "fwdgrad/objectives/quadratic.h"
#include "fwdgrad/optim/adam.h"
#include "fwdgrad/optim/bfg.h"
#include "fwdgrad/optim/checked.h"
#include "fwdgrad/optim/estimating.h"
#include "fwdgrad/optim/lean_es.h"
#include "fwdgrad/optim/momentum.h"
#include "fwdgrad/optim/rates.h"
#include "fwdgrad/optim/sgd.h"
#include "fwdgrad/theory/diagonal.h"
#include "fwdgrad/theory/distribution.h"
#include "fwdgrad/theory/optimum.h"
#include "fwdgrad/theory/pl_bound.h"
#include "fwdgrad/theory/spherical.h"
#include "fwdgrad/theory/theory.h"
#include "fwdgrad/theory/variance.h"
#include "fwdgrad/version.h"

namespace {

using namespace fwdgrad;

static_assert(std::is_same_v<Probe, std::variant<Dual, Antithetic, OneSided, Plain>>);
static_assert(
    std::is_same_v<Rule, std::variant<MeanOfSlopes, CentredRanks, Projection, GaussNewton>>);
static_assert(std::is_same_v<
              GuessUse, std::variant<ControlVariate, GuessAlone, AlongGuess, BestStepAlongGuess>>);
static_assert(std::is_base_of_v<torch::optim::SGD, optim::SGD> &&
              std::is_base_of_v<torch::optim::SGD, optim::BFG> &&
              std::is_base_of_v<torch::optim::SGD, optim::LeanES> &&
              std::is_base_of_v<torch::optim::Adam, optim::Adam> &&
              std::is_base_of_v<std::runtime_error, RankFailure>);
static_assert(std::is_same_v<decltype(mpi_world()), decltype(mpi_communicator(0))>);
static_assert(!kVersion.empty());

class HalfThePosition : public Guess {
 public:
  at::Tensor predict(const GuessContext& context) override { return context.position / 2; }
  void update(const GuessFeedback& feedback) override { TORCH_CHECK(feedback.population == 2); }
  [[nodiscard]] bool learns_from_slopes() const override { return true; }
};

void use_estimators() {
  const Mlp mlp(MlpOptions{.sizes = {3, 4, 2}, .activation = Activation::kElu, .seed = 1});
  const auto inputs = torch::linspace(-1, 1, 6).view({2, 3});
  const auto labels = torch::tensor({0, 1});
  const EstimatorOptions options{
      .population = 2,
      .probe = Antithetic{.sigma = 0.01},
      .distribution = Distribution::kRademacher,
      .seed = 7,
      .backend = Backend::kAuto,
      .reduced_draw = true,
      .batched = true,
      .chunk_size = 0,
      .guess = nullptr,
      .guess_use = ControlVariate{},
      .problem_dims = 0,
      .memory_budget = 0,
      .rule = GaussNewton{.damping = 0.1},
      .perturb = Perturb::kWeights,
      .rank = 0,
      .split_batch = false,
      .guide =
          Guide{.history = 2, .mix = 0.5, .scale = 2, .unbiased = false, .from_estimates = false},
      .sharding = {.communicator = {}, .exchange = Exchange::kSums}};
  Estimator guided(*mlp, options);
  guided.add_surrogate(torch::ones(26));
  const Estimate estimate = guided.backward(mlp->cross_entropy(inputs, labels));
  TORCH_CHECK(!is_unbiased(guided.options()) && guided.step() == 1 && !estimate.looped());
  TORCH_CHECK(estimate.failures() + estimate.zero_slopes() == 0 && estimate.dense().numel() == 26);
  const std::shared_ptr<const Directions> directions = guided.directions();
  TORCH_CHECK(directions->combine(directions->project(estimate.dense())).numel() == 26);

  const auto logits = [&] { return mlp->forward(inputs); };
  const std::vector<std::shared_ptr<Guess>> guesses{
      std::make_shared<HalfThePosition>(), std::make_shared<BootstrappedGuess>(0.1),
      std::make_shared<LearnedGuess>(
          LearnedGuessOptions{.form = LearnedForm::kDense, .beta = 0.1, .max_bytes = 1 << 20}),
      std::make_shared<SyntheticGuess>(SyntheticGuessOptions{
          .source = GuessSource(true_gradient_oracle), .beta = 1, .start = {}}),
      std::make_shared<LearnedSyntheticGuess>(LearnedSyntheticGuessOptions{
          .features = SyntheticFeatures::kOutputError, .beta = 0.5, .max_bytes = 1 << 20})};
  for (const auto& guess : guesses) {
    const Estimator estimator(*mlp,
                              {.population = 2, .guess = guess, .perturb = Perturb::kActivations});
    const Diagnosis diagnosis =
        diagnose(estimator, Objective::cross_entropy(logits, labels), {.samples = 10});
    TORCH_CHECK(diagnosis.gradient_norm > 0 && diagnosis.cosine.value > 0);
  }

  Estimator asker(mlp->parameters(), {.probe = OneSided{}, .seed = 1});
  const Candidates candidates = asker.ask();
  TORCH_CHECK(asker.tell(candidates, std::vector{2.0, 1.0}).loss.item<double>() == 1);
  TORCH_CHECK(centred_ranks(torch::tensor({3.0, 1.0}))[0].item<double>() == 0.5);
}

void use_optimizers() {
  Quadratic bowl = Quadratic::spherical(torch::ones(3, at::kDouble));
  const auto loss = [&] { return bowl->forward(); };
  const Hyperparameters tuned{
      {.name = "a", .value = 1, .low = 0.1, .high = 9, .scale = Scale::kLog, .apply = {}}};
  const auto y = torch::ones(1, at::kDouble);
  optim::SGD sgd(bowl->parameters(), optim::SGDOptions(0.1));
  optim::Momentum momentum(bowl->parameters(), optim::MomentumOptions(0.1).beta(0.5));
  optim::Adam adam(bowl->parameters(), optim::AdamOptions(0.1));
  optim::BFG bfg(*bowl, optim::BFGOptions(0.1),
                 {.population = 2, .guess = std::make_shared<HalfThePosition>()});
  optim::LeanES lean(*bowl, optim::LeanESOptions(0.1));
  optim::GLDSearch search({bowl->x},
                          {.max_radius = 1, .min_radius = 0.1, .cache_loss = true, .seed = 1});
  optim::GLDFast fast(bowl->parameters(),
                      {.radius = 1, .condition_number = 2, .cache_loss = true, .seed = 1});
  optim::JointDescent joint(
      sgd, tuned,
      {.train_probability = 0.5, .max_radius = 1, .min_radius = 0.1, .cache_loss = true, .seed = 1},
      optim::GradientFeed());
  optim::AcceleratedJointDescent accelerated(bowl->parameters(), {y},
                                             {.strong_convexity = 1,
                                              .smoothness = 1,
                                              .variance_bound = optim::VarianceBound::kTight,
                                              .variance_constant = 0,
                                              .train_probability = 0.5,
                                              .smoothing = 1e-4,
                                              .seed = 1});
  for (torch::optim::Optimizer* optimizer : std::initializer_list<torch::optim::Optimizer*>{
           &bfg, &sgd, &momentum, &adam, &lean, &search, &fast, &joint, &accelerated}) {
    optimizer->step(loss);
  }
  optim::step_with_learning_rates(sgd, torch::ones({}));
  const optim::Evaluations counted = search.evaluations();
  TORCH_CHECK(counted.values > 0 && joint.iterations() == 1 && loss().item<double>() < 1.5);

  optim::LookAheadTuner tuner(*bowl, adam, tuned,
                              {.budget = 400,
                               .validation_cost = 1,
                               .look_ahead_steps = 2,
                               .min_learning_rate = 1e-5,
                               .max_learning_rate = 1,
                               .spread = 0.1,
                               .coarse_rounds = 1,
                               .coarse_radius = 1,
                               .fine_rounds = 1,
                               .fine_radius = 1,
                               .back_off = 0.5,
                               .train_probability = 0.9,
                               .radius = 0.2,
                               .bias = 0,
                               .seed = 1});
  const auto draw = [&](uint64_t /*seed*/) { return Objective(loss); };
  const optim::LookAheadStep step = tuner.step(draw, draw);
  TORCH_CHECK(step.move == optim::LookAheadMove::kWarmUp);
}

void use_theory() {
  const theory::Sampling sampling{
      .distribution = Distribution::kGaussian, .dimension = 9, .population = 5};
  const theory::FourthMoments moments = theory::fourth_moments(sampling);
  const theory::Spherical sphere(
      {.method = theory::Method::kMomentum, .variance = variance_constant(sampling), .beta = 0.5});
  const theory::Diagonal diagonal(
      {.eigenvalues = {1, 2}, .distribution = Distribution::kSphere, .population = 1});
  const theory::Optimum bound = theory::PlBound({.smoothness = 1, .mu = 1, .variance = 1}).best();
  TORCH_CHECK(moments.u > 0 && sphere.rate(0.1) < 1 && diagonal.rate(0.1) < 1 && bound.rate < 1);
  TORCH_CHECK(theory::population_needed({.rate = 0.9,
                                         .method = theory::Method::kForwardGradient,
                                         .beta = 1,
                                         .distribution = Distribution::kGaussian,
                                         .dimension = 100,
                                         .intrinsic_dimension = {}}) > 1);

  const GradientEstimator exact = [](const at::Tensor& x, const Objective& /*loss*/) { return x; };
  const SphericalTrialResult trial =
      spherical_trial(exact, {.dimension = 3, .population = 1, .samples = 10, .seed = 1});
  const Measured bias = trial.squared_bias;
  TORCH_CHECK(std::abs(bias.value) < 1e-9);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): a failed check ends the program, and so the test.
int main() {
  use_estimators();
  use_optimizers();
  use_theory();
}
