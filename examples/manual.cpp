// The C++ blocks of docs/, with a function for each page. They are compiled but not run.
// tests/python/test_docs.py checks that every block stands here, apart from its white space.
#include <fwdgrad/distributed/mpi.h>
#include <fwdgrad/fwdgrad.h>

#include <iostream>
#include <numeric>

// Nothing calls these functions, so with internal linkage they would be unused.
// NOLINTBEGIN(misc-use-internal-linkage)

void tutorial() {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  const auto inputs = torch::randn({256, 10});
  const auto labels = inputs.slice(1, 0, 3).argmax(1);
  nn::Sequential net(nn::Linear(10, 32), nn::Tanh(), nn::Linear(32, 3));
  const auto loss = fwdgrad::Objective::cross_entropy([&] { return net->forward(inputs); }, labels);

  fwdgrad::Estimator estimator(*net, {.population = 20});
  std::cout << estimator.estimate(loss).loss;

  std::cout << fwdgrad::diagnose(estimator, loss);
  fwdgrad::Estimator better(*net,
                            fwdgrad::method_options("fg-activation", *net, {.population = 20}));
  std::cout << fwdgrad::diagnose(better, loss);

  torch::optim::Adam adam(net->parameters(), 1e-2);
  for (int step = 0; step < 100; ++step) {
    adam.zero_grad();
    better.backward(loss);
    adam.step();
  }

  const fwdgrad::Estimator es(*net, {.population = 20, .probe = fwdgrad::Antithetic{}});
  std::cout << fwdgrad::check(es, loss);
}

namespace nn = torch::nn;

void own_model(nn::Sequential& net, const fwdgrad::Objective& loss, fwdgrad::Estimator& estimator) {
  fwdgrad::optim::LeanES lean(*net, 0.01, {.population = 4, .rank = 1});
  lean.descend(loss);

  torch::save(estimator, "estimator.pt");
  torch::load(estimator, "estimator.pt");
}

void spiking(const torch::Tensor& inputs, const torch::Tensor& labels) {
  nn::Linear hidden(10, 32);
  nn::Linear readout(32, 3);
  const nn::ModuleList layers(hidden, readout);
  const auto logits = [&] {
    const auto current = hidden(inputs);
    auto voltage = torch::zeros_like(current);
    auto count = torch::zeros_like(current);
    for (int time = 0; time < 8; ++time) {
      voltage = 0.8 * voltage + current;
      const auto spikes = (voltage > 1).to(torch::kFloat);
      voltage = voltage - spikes;
      count = count + spikes;
    }
    return readout(count / 8);
  };
  fwdgrad::Estimator es(*layers,
                        fwdgrad::method_options("es-activation", *layers, {.population = 10}));
  torch::optim::Adam adam(layers->parameters(), 1e-2);
  for (int step = 0; step < 150; ++step) {
    adam.zero_grad();
    es.backward(fwdgrad::Objective::cross_entropy(logits, labels));
    adam.step();
  }
}

void black_boxes(nn::Sequential& net, const torch::Tensor& inputs) {
  const auto simulate = [](const torch::Tensor& point) {
    return (point - 1).abs().sum().item<double>();
  };
  const auto x = torch::zeros(5);
  fwdgrad::Estimator es({x}, {.population = 16,
                              .probe = fwdgrad::Antithetic{.sigma = 0.1},
                              .rule = fwdgrad::CentredRanks{}});
  torch::optim::Adam adam({x}, 0.03);
  for (int step = 0; step < 100; ++step) {
    const auto candidates = es.ask();
    std::vector<double> losses(candidates.size());
    for (int64_t i = 0; i < candidates.size(); ++i) {
      losses[i] = simulate(candidates[i][0]);
    }
    adam.zero_grad();
    es.tell(candidates, losses);
    adam.step();
  }

  fwdgrad::optim::SNES snes({x}, {.sigma = 1});
  for (int step = 0; step < 200; ++step) {
    snes.step([&] { return torch::tensor(simulate(x)); });
  }
  std::cout << snes.best_loss();

  fwdgrad::PersistentES unrolled(
      fwdgrad::Estimator(*net, {.population = 50, .probe = fwdgrad::Antithetic{.sigma = 0.05}}),
      {.windows = 20, .start = [] { return fwdgrad::UnrollState{torch::ones(10)}; }});
  unrolled.backward([&](const fwdgrad::UnrollState& state) {
    const auto next = state[0] + 0.1 * net->forward(state[0]).sum();
    return fwdgrad::UnrollResult{.state = {next}, .loss = next.square().mean()};
  });

  fwdgrad::optim::LeanES lean(
      *net, 1e-3, {.population = 16, .probe = fwdgrad::Antithetic{.sigma = 0.01}, .rank = 1});
  const auto candidates = lean.ask();
  std::vector<int64_t> members(32);
  std::iota(members.begin(), members.end(), 0);
  torch::Tensor rewards;
  candidates.by_rows(members,
                     [&] { rewards = net->forward(inputs[0].expand({32, -1})).select(1, 0); });
  lean.tell(candidates, -rewards);
}

void own_method(nn::Sequential& net, const fwdgrad::Objective& loss) {
  struct Signs : fwdgrad::CoefficientRule {
    [[nodiscard]] torch::Tensor coefficients(const fwdgrad::Readings& readings) const override {
      return readings.slopes().sign() / readings.slopes().size(-1);
    }
  };
  const fwdgrad::Estimator signs(*net, {.population = 16, .rule = Signs{}});
  std::cout << fwdgrad::diagnose(signs, loss);

  struct SmallFirstLayer : fwdgrad::Noise {
    [[nodiscard]] std::shared_ptr<const fwdgrad::Directions> draw(
        const fwdgrad::DrawContext& context) const override {
      return fwdgrad::transformed(fwdgrad::draw_standard(context),
                                  [](std::vector<torch::Tensor> noise) {
                                    noise[0] = noise[0] / 10;
                                    return noise;
                                  });
    }
  };
  fwdgrad::Estimator(*net, {.population = 16, .noise = std::make_shared<SmallFirstLayer>()})
      .backward(loss);
}

void joint_descent(nn::Sequential& net, const torch::Tensor& inputs, const torch::Tensor& labels,
                   const fwdgrad::Objective& loss) {
  const auto batch = [&](uint64_t /*seed*/) { return [&] { return loss(); }; };
  torch::optim::SGD sgd(net->parameters(), 1e-4);
  fwdgrad::optim::LookAheadTuner tuner(*net, sgd, {}, {.budget = 1000});
  while (!tuner.finished()) {
    tuner.step(batch, batch);
  }

  const auto scale = torch::ones(1);
  fwdgrad::optim::JointDescent joint(sgd, {scale}, {.min_radius = 1e-3});
  joint.step([&] { return nn::functional::cross_entropy(scale * net->forward(inputs), labels); });
}

void clusters(nn::Sequential& net, const fwdgrad::Objective& loss) {
  const auto world = fwdgrad::mpi_world();
  fwdgrad::Estimator(*net, {.population = 1000, .sharding = {.communicator = world}})
      .backward(loss);
}

void theory() {
  namespace theory = fwdgrad::theory;
  const double c = theory::variance_constant({.dimension = 100, .population = 1});
  const theory::Spherical momentum(
      {.method = theory::Method::kMomentum, .variance = c, .beta = 0.02});
  if (const auto best = momentum.best()) {
    std::cout << momentum.steps_to_reach(best->learning_rate, 1e-6).value_or(-1);
  }

  const auto coordinate = [](const torch::Tensor& x, const fwdgrad::Objective& /*loss*/) {
    return 100 * x * torch::one_hot(torch::randint(100, {}, torch::kLong), 100);
  };
  std::cout << fwdgrad::spherical_trial(coordinate, {.dimension = 100});

  const auto bowl = fwdgrad::Quadratic::spherical(torch::ones({20, 5, 100}));
  fwdgrad::optim::SGD sgd(bowl->parameters(), 1);
  fwdgrad::Estimator(*bowl, {.problem_dims = 2}).backward([&] { return bowl->forward(); });
  fwdgrad::optim::step_with_learning_rates(sgd, torch::logspace(-3, -2, 20));
}

// NOLINTEND(misc-use-internal-linkage)
