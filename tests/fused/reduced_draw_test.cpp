#include "fwdgrad/fused/reduced_draw.h"

#include "fwdgrad/fused/measure_perceptron.h"
#include "fwdgrad/general/closure_meter.h"
#include "support/simd_targets.h"
#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// Repeats the first row, and makes two others zero.
void make_degenerate(const at::Tensor& inputs) {
  inputs[2] = inputs[0];
  inputs[1] = 0;
  inputs[-1] = 0;
}

/// The dense directions that reduced noise Z stands for: Z Q^T in the first layer.
class LiftedDirections final : public Directions {
 public:
  LiftedDirections(const detail::Sampler& sampler, detail::Layout full, at::Tensor basis)
      : Directions(full, sampler.population), basis_(std::move(basis)) {
    full.entries[0].shape[1] = basis_.size(0);
    reduced_ = sampler.directions(full);
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    auto members = reduced_->members(first, count);
    const auto lifted = members[0].matmul(basis_);
    members[0] = lifted.slice(2, 0, -1).contiguous();
    members[1] = lifted.select(2, -1).contiguous();
    return members;
  }

 private:
  at::Tensor basis_;
  std::unique_ptr<Directions> reduced_;
};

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
  const detail::ReducedDraw draw(inputs);
  const auto with_ones = torch::cat({inputs, torch::ones({20, 1}, at::kDouble)}, 1);
  const auto projector = draw.basis().t().mm(draw.basis());

  REQUIRE(draw.factor().equal(draw.factor().triu()));
  REQUIRE(draw.factor().diagonal().gt(0).all().item<bool>());
  REQUIRE(relative_gap(draw.factor().mm(draw.basis()), with_ones) < 1e-13);
  REQUIRE(relative_gap(with_ones.mm(projector), with_ones) < 1e-9);
  // The raised diagonal, 6e-14, over the smallest eigenvalue, which is 1e-6 for the tiny inputs.
  REQUIRE(relative_gap(projector.mm(projector), projector) < 1e-6);
}

TEST_CASE("Reduced slopes are the torch backend's along the lifted noise", "[reduced]") {
  const int64_t examples = GENERATE(5, 16, 37, 100);
  const auto activation = GENERATE(Activation::kRelu, Activation::kGelu);
  const auto stencil = detail::stencil_of(probe_number(GENERATE(range(0, 4))));
  const bool degenerate = GENERATE(false, true);
  CAPTURE(examples, activation, stencil.steps, degenerate);
  const Classifier problem({150, 50, 9, 4}, examples, activation);
  if (degenerate) {
    make_degenerate(problem.inputs);
  }
  const at::NoGradGuard no_grad;
  const detail::PerceptronBatch batch{.parameters = problem.mlp->parameters(),
                                      .activation = activation,
                                      .inputs = problem.inputs,
                                      .labels = problem.labels};
  const detail::Sampler sampler{.population = 3, .key = {7}};
  const auto basis = detail::ReducedDraw(problem.inputs).basis();
  const detail::Closure loss = problem.objective();
  const LiftedDirections lifted(sampler, detail::Layout::of(batch.parameters), basis);
  const auto within_basis = [&](const detail::Measurement& measurement) {
    return torch::cat({measurement.sums[0], measurement.sums[1].unsqueeze(1)}, 1).mm(basis.t());
  };

  // A repeated row's own extra input, a millionth of its length, adds noise of that size.
  const double tolerance = degenerate ? 1e-5 : 1e-10;
  on_each_simd_target([&] {
    detail::LossRunner runner(loss, {}, at::kCPU);
    const auto expected =
        detail::ClosureMeter({.runner = runner, .closure = loss, .tensors = batch.parameters},
                             /*batched=*/true, {})
            .measure(lifted, stencil);
    const auto actual = detail::measure_perceptron(batch, sampler, stencil, /*reduced=*/true, {});
    REQUIRE(relative_gap(actual.slopes, expected.slopes) < tolerance);
    REQUIRE(relative_gap(within_basis(actual), within_basis(expected)) < tolerance);
    REQUIRE(relative_gap(actual.sums[2], expected.sums[2]) < tolerance);
  });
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
  REQUIRE_FALSE(reduced(20, {.population = 30, .backend = Backend::kTorch}));
}

}  // namespace fwdgrad::testing
