// Noise that is added to layers' outputs, against the same noise on their weights.
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "support/autocast.h"
#include "support/guesses.h"
#include "support/layered_models.h"

namespace fwdgrad::testing {
namespace {

/// Requires that the parameters whose letter is among `letters` took offsets, and that every other
/// has a reason.
void require_offsets(const std::vector<std::string>& reasons, const LayeredModel& model,
                     std::string_view letters) {
  CAPTURE(reasons);
  REQUIRE(reasons.size() == model.offsets.size());
  for (size_t i = 0; i < reasons.size(); ++i) {
    REQUIRE(reasons[i].empty() == (letters.find(model.offsets[i]) != std::string_view::npos));
  }
}

/// What the torch backend measures, before its sums are lifted.
detail::Measurement measure_unlifted(const LayeredModel& model, const EstimatorOptions& options) {
  const Estimator estimator(model.parameters, options);
  const Objective loss = model.loss();
  const detail::OwnArithmetic own_arithmetic;
  const auto task = detail::Task::of(estimator, loss);
  const auto request = task.request(task.draw(task.weights));
  return task.with_runner([&](detail::LossRunner& runner) {
    return detail::variables_for(task, runner)
        ->measurer(request)
        ->measure(request.everyone(), true);
  });
}

double loss_moved_by(const LayeredModel& model, at::TensorList change, double step) {
  const at::NoGradGuard no_graph;
  std::vector<at::Tensor> before;
  for (size_t i = 0; i < change.size(); ++i) {
    before.push_back(model.parameters[i].clone());
    model.parameters[i].add_(change[i], step);
  }
  const auto loss = model.loss()().item<double>();
  for (size_t i = 0; i < change.size(); ++i) {
    model.parameters[i].copy_(before[i]);
  }
  return loss;
}

std::vector<at::Tensor> only_member(const Directions& directions, int64_t member) {
  auto tensors = directions.members(member, 1);
  std::ranges::transform(tensors, tensors.begin(), [](const at::Tensor& one) { return one[0]; });
  return tensors;
}

}  // namespace

TEST_CASE("Low-rank offsets give what the formed noise gives in a loop", "[tuned]") {
  const auto name = GENERATE(from_range(layered_model_names()));
  const int probe = GENERATE(0, 1, 2);
  const int64_t rank = GENERATE(1, 3);
  CAPTURE(name, probe, rank);
  const auto model = layered_model(name);
  EstimatorOptions options{.population = 5,
                           .probe = probe_number(probe),
                           .chunk_size = 2,
                           .rule = probe == 2 ? Rule(CentredRanks{}) : MeanOfSlopes{},
                           .rank = rank};
  const auto tuned = Estimator(model.parameters, options).estimate(model.loss());
  require_offsets(tuned.dense_reasons, model, "aflF");
  options.batched = false;
  require_same_estimate(tuned, Estimator(model.parameters, options).estimate(model.loss()), 1e-10);
}

TEST_CASE("Dense noise gives the same on the tuned path as in a loop", "[tuned]") {
  const auto name = GENERATE(from_range(layered_model_names()));
  const int probe = GENERATE(0, 1);
  CAPTURE(name, probe);
  const auto model = layered_model(name);
  EstimatorOptions options{.population = 40, .probe = probe_number(probe), .reduced_draw = false};
  const auto tuned = Estimator(model.parameters, options).estimate(model.loss());
  require_offsets(tuned.dense_reasons, model, "");
  CAPTURE(tuned.loop_reason);
  REQUIRE_FALSE(tuned.looped());
  options.batched = false;
  require_same_estimate(tuned, Estimator(model.parameters, options).estimate(model.loss()), 1e-10);
}

TEST_CASE("LeanES with a rank takes the step of an Estimator and SGD", "[tuned][lean]") {
  const auto name = GENERATE(from_range(layered_model_names()));
  // The larger population is updated in two groups.
  const auto [rank, population] = GENERATE(table<int64_t, int64_t>({{1, 1}, {2, 35}}));
  CAPTURE(name, rank);
  const auto sgd_options = optim::SGDOptions(0.1).weight_decay(0.01);
  EstimatorOptions options{.population = population, .probe = probe_number(1), .rank = rank};
  const auto model = layered_model(name);
  const auto start = flat_copy(model.parameters);
  const auto lean = optim::LeanES(model.parameters, sgd_options, options).descend(model.loss());
  require_offsets(lean.dense_reasons, model, "afl");

  const auto plain = layered_model(name);
  options.batched = false;
  const auto expected = Estimator(plain.parameters, options).backward(plain.loss());
  optim::SGD(plain.parameters, sgd_options).step();
  REQUIRE(relative_gap(lean.slopes, expected.slopes) < 1e-10);
  REQUIRE(relative_gap(flat_copy(model.parameters) - start, flat_copy(plain.parameters) - start) <
          1e-10);
}

TEST_CASE("A reduced member measures what its dense direction would", "[tuned][reduced]") {
  const auto name = GENERATE(from_range(layered_model_names()));
  const bool dual = GENERATE(true, false);
  CAPTURE(name, dual);
  const auto model = layered_model(name);
  const auto measured = measure_unlifted(
      model, {.population = 64, .probe = probe_number(dual ? 0 : 1), .chunk_size = 9});
  require_offsets(measured.dense_reasons, model, dual ? "afF" : "a");
  if (!measured.reduction) {
    return;
  }
  const auto gradient = backprop(model.loss(), model.parameters);
  for (const int64_t member : {0, 63}) {
    // The lift fills in the noise that was not drawn, which must make no difference at any sigma.
    const auto direction = measured.reduction->lift(
        only_member(*measured.reduction->directions, member), torch::ones({1}, at::kDouble), {5});
    if (name == "two lookups") {
      direction[0][0].zero_();  // The padding row is never perturbed.
    }
    const double expected =
        dual ? flat_copy(direction).dot(gradient).item<double>()
             : (loss_moved_by(model, direction, 0.1) - loss_moved_by(model, direction, -0.1)) / 0.2;
    // The factorisation's raised diagonal leaves an error of about a millionth in repeated rows.
    REQUIRE_THAT(measured.slopes[member].item<double>(), WithinAbs(expected, 1e-6));
  }
}

TEST_CASE("A lifted member is standard normal, and projecting is the adjoint of embedding",
          "[tuned][reduced]") {
  const auto name = GENERATE(from_range(layered_model_names()));
  CAPTURE(name);
  const auto model = layered_model(name);
  const auto reduction = measure_unlifted(model, {.population = 400}).reduction;
  const auto small = only_member(*reduction->directions, 0);
  const auto gradient = torch::autograd::grad({model.loss()()}, model.parameters);
  REQUIRE_THAT(
      flat_copy(reduction->embed(small)).dot(flat_copy(gradient)).item<double>(),
      WithinRel(flat_copy(small).dot(flat_copy(reduction->project(gradient))).item<double>(),
                1e-9));
  REQUIRE(relative_gap(flat_copy(reduction->embed(reduction->project(gradient))),
                       flat_copy(gradient)) < 1e-6);

  std::vector<at::Tensor> members;
  for (uint64_t member = 0; member < 400; ++member) {
    members.push_back(
        flat_copy(reduction->lift(only_member(*reduction->directions, static_cast<int64_t>(member)),
                                  torch::ones({1}, at::kDouble), {member})));
  }
  // Each coordinate, and the gradient's direction, has a mean square of 1 with a standard error of
  // sqrt(2 / 400). Its tail is heavier than a normal's, hence 6 of those for 10,000 coordinates.
  const auto all = torch::stack(members);
  const auto along = all.mv(flat_copy(gradient) / flat_copy(gradient).norm()).unsqueeze(1);
  const auto squares = torch::cat({all, along}, 1).square().mean(0);
  REQUIRE((squares - 1).abs().max().item<double>() < 6 * std::sqrt(2.0 / 400));
  REQUIRE_THAT(squares.mean().item<double>(), WithinAbs(1, 5 * std::sqrt(2.0 / all.numel())));
}

TEST_CASE("The reduced draw has the dense draw's mean and variance on a closure",
          "[tuned][reduced]") {
  const auto name = GENERATE(as<std::string>(), "tied weights", "a layer that runs twice",
                             "a weight in a penalty", "LoRA", "linear layers");
  CAPTURE(name);
  const auto model = layered_model(name);
  Estimator estimator(model.parameters, {.population = 128});
  REQUIRE(estimator.estimate(model.loss()).reduced_draw);
  require_law(diagnose(estimator, model.loss(), {.samples = 200}));
}

TEST_CASE("A closure's reduced draw is unbiased with a guess outside the batch's span",
          "[tuned][reduced]") {
  const auto model = layered_model("tied weights");
  const auto gradient = backprop(model.loss(), model.parameters);
  const auto guess = gradient + (torch::randn_like(gradient) * gradient.square().mean().sqrt() * 3);
  Estimator estimator(model.parameters, {.population = 128, .guess = fixed_guess(guess)});
  REQUIRE(estimator.estimate(model.loss()).reduced_draw);
  require_law(diagnose(estimator, model.loss(), {.samples = 200}));
}

TEST_CASE("A step whose directions were asked for measures along them", "[tuned][reduced]") {
  const auto model = layered_model("linear layers");
  Estimator estimator(model.parameters, {.population = 64});
  const auto directions = estimator.directions();
  const auto estimate = estimator.estimate(model.loss());
  REQUIRE_THAT(estimate.dense_reasons[0], ContainsSubstring("directions were asked for"));
  REQUIRE(relative_gap(estimate.slopes,
                       directions->project(backprop(model.loss(), model.parameters))) < 1e-10);
  REQUIRE(estimator.estimate(model.loss()).reduced_draw);
}

TEST_CASE("A closure that changes between its calls draws densely", "[tuned][reduced]") {
  const int change = GENERATE(0, 1, 2);
  CAPTURE(change);
  torch::manual_seed(0);
  const auto weight = torch::randn({40, 48}, at::kDouble).requires_grad_();
  const auto inputs = torch::randn({2, 4, 48}, at::kDouble);
  int calls = 0;
  const Objective loss = [&] {
    const bool later = calls++ > 0;
    auto total = at::linear(inputs[change == 0 && later ? 1 : 0], weight).sin().sum();
    if (later && change > 0) {
      total = total + (change == 1 ? weight : at::linear(inputs[1], weight)).sum();
    }
    return total;
  };
  Estimator estimator({weight}, {.population = 64});
  const auto estimate = estimator.estimate(loss);
  REQUIRE_FALSE(estimate.reduced_draw);
  REQUIRE_THAT(estimate.dense_reasons[0], ContainsSubstring(change == 1 ? "aten::sum" : "differ"));
  estimator.set_step(0);
  REQUIRE(relative_gap(estimate.slopes, estimator.directions()->project(backprop(loss, {weight}))) <
          1e-10);
}

TEST_CASE("A row that is not finite, and is masked out, spares the reduced draw",
          "[tuned][reduced]") {
  torch::manual_seed(0);
  const auto weight = torch::randn({40, 48}, at::kDouble);
  const auto inputs = torch::randn({4, 48}, at::kDouble);
  inputs[2][0] = NAN;
  const auto estimate = Estimator({weight}, {.population = 64}).estimate([&] {
    return at::linear(inputs, weight).slice(0, 0, 2).sin().sum();
  });
  REQUIRE(estimate.reduced_draw);
  REQUIRE(estimate.failures() == 0);
  REQUIRE(estimate.dense().isfinite().all().item<bool>());
}

TEST_CASE("The budget and the chunks change a reduced estimate only by rounding",
          "[tuned][reduced]") {
  // These layers are large enough for oneDNN, and for their outputs to be kept between chunks.
  torch::manual_seed(0);
  nn::Sequential net(nn::Linear(256, 256), nn::Dropout(0.2), nn::GELU(), nn::Linear(256, 256));
  const auto inputs = torch::randn({64, 256});
  const auto estimate = [&](int64_t chunk_size, int64_t budget) {
    torch::manual_seed(1);
    return Estimator(*net, {.population = 12, .chunk_size = chunk_size, .memory_budget = budget})
        .estimate([&] { return net->forward(inputs).square().mean(); });
  };
  const auto whole = estimate(12, 0);
  REQUIRE(whole.reduced_draw);
  require_same_estimate(estimate(5, 0), whole, 1e-4);
  require_same_estimate(estimate(0, 1), whole, 1e-4);
}

TEST_CASE("A kept output is not used for another input or a changed weight", "[tuned]") {
  torch::manual_seed(0);
  const auto scale = torch::ones({1}, at::kDouble);
  const auto frozen = torch::randn({2, 80, 80}, at::kDouble);
  const auto inputs = torch::randn({2, 3, 80}, at::kDouble);
  const bool other_weight = GENERATE(true, false);
  std::vector<double> sums;
  Estimator estimator({scale}, {.population = 300});
  const auto loss = [&] {
    const auto turn = std::ssize(sums) % 2;
    const auto sum =
        at::linear(inputs[other_weight ? 0 : turn], frozen[other_weight ? turn : 0]).sum();
    sums.push_back(sum.item<double>());
    return sum * scale;
  };
  estimator.estimate(loss);
  sums.clear();
  estimator.estimate(loss);
  // The first call is plain, and each of the others takes a chunk.
  REQUIRE(sums.size() == 4);
  REQUIRE(sums[1] != sums[2]);
  REQUIRE_THAT(sums[2], WithinRel(sums[0], 1e-12));
  REQUIRE_THAT(sums[3], WithinRel(sums[1], 1e-12));
}

TEST_CASE("A weight of 16 bits, or under autocast, takes low-rank noise as offsets", "[tuned]") {
  const bool autocast = GENERATE(true, false);
  torch::manual_seed(0);
  const auto dtype = autocast ? at::kFloat : at::kBFloat16;
  const auto weight = torch::randn({8, 16}, dtype);
  const auto inputs = torch::randn({4, 16}, dtype);
  std::optional<Autocast> lowered;
  if (autocast) {
    lowered.emplace(at::kCPU);
  }
  const auto loss = [&] { return at::linear(inputs, weight).to(at::kFloat).sum(); };
  EstimatorOptions options{.population = 4, .rank = 1};
  const auto estimate = Estimator({weight}, options).estimate(loss);
  REQUIRE(estimate.dense_reasons[0].empty());
  options.batched = false;
  require_same_estimate(estimate, Estimator({weight}, options).estimate(loss), 0.05);
}

}  // namespace fwdgrad::testing
