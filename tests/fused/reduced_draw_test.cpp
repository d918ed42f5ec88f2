#include "fwdgrad/noise/reduced_draw.h"

#include "fwdgrad/fused/perceptron_measurer.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/run/closure_measurer.h"
#include "support/simd_targets.h"
#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

using Bias = detail::ReducedDraw::Bias;

/// Repeats the first row, and makes two others zero.
void make_degenerate(const at::Tensor& inputs) {
  inputs[2] = inputs[0];
  inputs[1] = 0;
  inputs[-1] = 0;
}

detail::PerceptronBatch batch_of(const Classifier& problem) {
  return {.parameters = problem.mlp->parameters(),
          .activation = problem.mlp->options().activation,
          .inputs = problem.inputs,
          .loss = {.labels = problem.labels}};
}

/// The dense directions that reduced noise Z stands for: Z Q^T in each of the first layers.
class LiftedDirections final : public Directions {
 public:
  LiftedDirections(const detail::Sampler& sampler, Layout full, std::vector<at::Tensor> bases)
      : Directions(full, sampler.population), bases_(std::move(bases)) {
    for (size_t l = 0; l < bases_.size(); ++l) {
      full.entries[2 * l].shape[1] = bases_[l].size(0);
    }
    reduced_ = sampler.directions(full);
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    auto members = reduced_->members(first, count);
    for (size_t l = 0; l < bases_.size(); ++l) {
      const auto lifted = members[2 * l].matmul(bases_[l]);
      members[2 * l] = lifted.slice(2, 0, -1).contiguous();
      members[(2 * l) + 1] = lifted.select(2, -1).contiguous();
    }
    return members;
  }

 private:
  std::vector<at::Tensor> bases_;
  std::shared_ptr<const Directions> reduced_;
};

/// Requires that the fused backend reduces just the first `layers`, and there measures as the torch
/// backend does along the lifted noise.
void require_lifted_slopes(const Classifier& problem, int64_t population,
                           const detail::Stencil& stencil, size_t layers, double tolerance) {
  const at::NoGradGuard no_grad;
  const auto batch = batch_of(problem);
  const auto pass = detail::clean_pass(batch, /*with_derivatives=*/false);
  std::vector<at::Tensor> bases;
  for (size_t l = 0; l < layers; ++l) {
    bases.push_back(detail::ReducedDraw(pass.noise_inputs[l].t()).basis());
  }
  const detail::Sampler sampler{.population = population, .key = {7}};
  const detail::Closure loss = problem.objective();
  const auto layout = Layout::of(batch.parameters);
  const detail::Request lifted{
      .directions = std::make_shared<LiftedDirections>(sampler, layout, bases), .stencil = stencil};
  const auto seen = [&](const detail::Measurement& measured, size_t l) {
    const auto sum = torch::cat({measured.sums[2 * l], measured.sums[(2 * l) + 1].unsqueeze(1)}, 1);
    return l < layers ? sum.mm(bases[l].t()) : sum;
  };

  on_each_simd_target([&] {
    detail::Model model;
    detail::LossRunner runner({.loss = loss, .parameters = batch.parameters, .model = model});
    const auto expected =
        detail::ClosureMeasurer(lifted,
                                {.runner = runner, .closure = loss, .tensors = batch.parameters},
                                /*batched=*/true)
            .measure(lifted.everyone(), /*with_sums=*/true);
    const detail::Ranks alone;
    detail::PerceptronMeasurer reduced(
        {.directions = sampler.directions(layout), .stencil = stencil, .dense_reason = ""}, batch,
        alone);
    auto actual = reduced.measure(lifted.everyone(), /*with_sums=*/true);
    REQUIRE(actual.reduction != nullptr);
    actual.sums = actual.reduction->lift(actual.sums, actual.slopes, {3});
    REQUIRE(relative_gap(actual.slopes, expected.slopes) < tolerance);
    for (size_t l = 0; l < batch.layers(); ++l) {
      REQUIRE(relative_gap(seen(actual, l), seen(expected, l)) < tolerance);
    }
  });
}

}  // namespace

TEST_CASE("The factors give back the batch, with repeated and all-zero rows too", "[reduced]") {
  torch::manual_seed(0);
  auto inputs = torch::rand({20, 50}, at::kDouble) * GENERATE(1e-3, 1.0, 255.0);
  const int kind = GENERATE(0, 1, 2);
  if (kind == 1) {
    make_degenerate(inputs);
  } else if (kind == 2) {
    inputs = inputs[0].expand({20, 50});
  }
  const auto bias = GENERATE(Bias::kLastColumn, Bias::kNone);
  const detail::ReducedDraw draw(inputs, bias, /*plain=*/GENERATE(false, true));
  const auto x =
      torch::cat({inputs, torch::ones({20, bias == Bias::kNone ? 0 : 1}, at::kDouble)}, 1);
  const auto projector = draw.basis().t().mm(draw.basis());

  REQUIRE(draw.factor().equal(draw.factor().triu()));
  REQUIRE(draw.factor().diagonal().gt(0).all().item<bool>());
  REQUIRE(relative_gap(draw.factor().mm(draw.basis()), x) < 1e-13);
  REQUIRE(relative_gap(x.mm(projector), x) < 1e-9);
  // The raised diagonal, 6e-14, over the smallest eigenvalue, which is 1e-6 for the tiny inputs.
  REQUIRE(relative_gap(projector.mm(projector), projector) < 1e-6);
}

TEST_CASE("Reduced slopes are the torch backend's along the lifted noise", "[reduced]") {
  const int64_t examples = GENERATE(5, 16, 37, 100);
  const auto activation = GENERATE(Activation::kRelu, Activation::kGelu);
  const auto stencil = detail::stencil_of(probe_number(GENERATE(range(0, 4))));
  const bool degenerate = GENERATE(false, true);
  CAPTURE(examples, activation, stencil.steps, degenerate);
  const Classifier problem({examples == 37 ? 650 : 150, 50, 9, 4}, examples, activation);
  if (degenerate) {
    make_degenerate(problem.inputs);
  }
  // A repeated row's own extra input, a millionth of its length, adds noise of that size.
  require_lifted_slopes(problem, 3 + (examples / 4), stencil, 1, degenerate ? 1e-5 : 1e-10);
}

TEST_CASE("FG reduces every hidden layer where that pays, and ES only the first", "[reduced]") {
  const auto activation = GENERATE(Activation::kRelu, Activation::kTanh);
  const int probe = GENERATE(0, 1);
  CAPTURE(activation, probe);
  require_lifted_slopes(Classifier({60, 53, 50, 55, 2, 30}, 11, activation), 20,
                        detail::stencil_of(probe_number(probe)), probe == 0 ? 3 : 1, 1e-10);
}

TEST_CASE("Reducing later layers keeps FG's mean and covariance", "[reduced]") {
  const Classifier problem({4, 4, 4, 2}, 2, GENERATE(Activation::kRelu, Activation::kTanh));
  Estimator estimator(*problem.mlp, {.population = 20, .seed = 1});
  const detail::Sampler sampler{.population = 20, .key = {}};
  const auto batch = batch_of(problem);
  const detail::Ranks alone;
  const detail::PerceptronMeasurer reduced(
      {.directions = sampler.directions(Layout::of(batch.parameters)), .dense_reason = ""}, batch,
      alone);
  REQUIRE(reduced.request().directions->layout().entries[3].size() == 0);
  std::vector<at::Tensor> samples(5000);
  std::ranges::generate(samples, [&] { return estimator.estimate(problem.objective()).dense(); });
  const auto estimates = torch::stack(samples);
  const auto g = backprop(problem.objective(), problem.mlp->parameters());
  const auto covariance = (g.dot(g) * torch::eye(50) + g.outer(g)) / 20;

  // The worst of 1,325 distinct scores passes 5 once in 1,300 seeds.
  REQUIRE(worst_z_score(estimates, g) < 5);
  REQUIRE(worst_z_score(estimates.unsqueeze(1) * estimates.unsqueeze(2), covariance + g.outer(g)) <
          5);
}

TEST_CASE("The kernels factorise and lift as tensor algebra does, on any threads", "[reduced]") {
  torch::manual_seed(0);
  const auto dtype = GENERATE(at::kDouble, at::kFloat);
  const int64_t examples = GENERATE(1, 32, 33, 100);
  const int64_t features = GENERATE(127, 128, 333);
  const auto bias = GENERATE(Bias::kLastColumn, Bias::kNone);
  CAPTURE(dtype, examples, features, bias);
  const auto inputs = torch::rand({examples, features}, dtype);
  const auto sum = torch::randn({101, examples}, dtype);
  const auto lift = [&](const detail::ReducedDraw& draw) {
    return draw.lift(sum, torch::tensor({0.7, std::nan(""), -0.2}, dtype), {5});
  };
  const auto lift_on = [&](int count) {
    const Threads threads(count);
    return lift(detail::ReducedDraw(inputs, bias));
  };
  const double tolerance = dtype == at::kDouble ? 1e-11 : 1e-5;
  on_each_simd_target([&] {
    const detail::ReducedDraw plain(inputs, bias, /*plain=*/true);
    const detail::ReducedDraw fast(inputs, bias);
    REQUIRE(relative_gap(fast.factor(), plain.factor()) < tolerance);
    REQUIRE(relative_gap(fast.basis(), plain.basis()) < tolerance);
    REQUIRE(relative_gap(lift(fast), lift(plain)) < tolerance);
  });
#ifdef FWDGRAD_HAS_HIGHWAY
  REQUIRE(lift_on(1).equal(lift_on(3)));
#else
  REQUIRE(relative_gap(lift_on(1), lift_on(3)) < tolerance);
#endif
}

TEST_CASE("The reduced draw has the dense draw's mean and covariance", "[reduced]") {
  const bool dual = GENERATE(true, false);
  const bool degenerate = GENERATE(false, true);
  CAPTURE(dual, degenerate);
  const Classifier problem({8, 3, 2}, 5, Activation::kTanh, at::kFloat);
  if (degenerate) {
    make_degenerate(problem.inputs);
  }
  // Each sample is an estimate and the products of its entries: 35 + 35^2 values.
  const auto moments = [&](bool reduced) {
    Estimator estimator(*problem.mlp, {.population = 20,
                                       .probe = dual ? Probe(Dual{}) : Antithetic{.sigma = 0.5},
                                       .seed = reduced ? 1U : 2U,
                                       .reduced_draw = reduced});
    REQUIRE(estimator.estimate(problem.objective()).reduced_draw == reduced);
    std::vector<at::Tensor> samples(5000);
    std::ranges::generate(samples, [&] { return estimator.estimate(problem.objective()).dense(); });
    const auto estimates = torch::stack(samples).to(at::kDouble);
    return torch::cat({estimates, (estimates.unsqueeze(1) * estimates.unsqueeze(2)).flatten(1)}, 1);
  };
  const auto reduced = moments(true);

  // The worst of 665 distinct scores passes 5 once in 2,600 seeds.
  REQUIRE(worst_z_score(reduced - moments(false), torch::zeros({})) < 5);
  if (dual) {
    const auto g = backprop(problem.objective(), problem.mlp->parameters());
    const auto covariance = (g.dot(g) * torch::eye(35) + g.outer(g)) / 20;
    REQUIRE(worst_z_score(reduced, torch::cat({g, (covariance + g.outer(g)).flatten()})) < 5);
  }
}

TEST_CASE("The draw is reduced only where that is valid and pays", "[reduced]") {
  const auto reduced = [](int64_t examples, const EstimatorOptions& options) {
    return Classifier({60, 40, 3}, examples).estimate(options).reduced_draw;
  };
  REQUIRE(reduced(20, {.population = 30}));
  REQUIRE_FALSE(reduced(61, {.population = 300}));
  REQUIRE_FALSE(reduced(20, {.population = 2}));
  REQUIRE_FALSE(reduced(20, {.population = 30, .distribution = Distribution::kRademacher}));
}

TEST_CASE("An estimate says why each parameter's noise was dense", "[reduced]") {
  const auto reasons = [](int64_t examples, const EstimatorOptions& options) {
    return Classifier({60, 40, 40, 3}, examples).estimate(options).dense_reasons;
  };
  const auto fg = reasons(20, {.population = 30});
  REQUIRE(fg.size() == 6);
  REQUIRE(std::ranges::count(fg, "") == 4);
  REQUIRE_THAT(fg[5], ContainsSubstring("output layer"));
  REQUIRE_THAT(reasons(20, {.population = 30, .probe = Antithetic{}})[2], ContainsSubstring("ES"));
  REQUIRE_THAT(reasons(61, {.population = 300})[0], ContainsSubstring("more rows"));
  REQUIRE_THAT(reasons(20, {.population = 30, .rule = GaussNewton{}})[0],
               ContainsSubstring("rule"));
  const auto low_rank = reasons(20, {.rank = 1});
  REQUIRE(low_rank[0].empty());
  REQUIRE_FALSE(low_rank[1].empty());
  REQUIRE(reasons(20, {.perturb = Perturb::kActivations}).empty());
  REQUIRE(reasons(20, {.backend = Backend::kSimulated}).empty());
}

}  // namespace fwdgrad::testing
