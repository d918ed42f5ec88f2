#include <ATen/DeviceAccelerator.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "device/cases.h"
#include "fwdgrad/runtime/free_memory.h"
#include "support/autocast.h"
#include "support/awkward_models.h"
#include "support/guesses.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {
namespace {

void skip_without_gpu() {
  if (!torch::cuda::is_available()) {
    SKIP("there is no CUDA device");
  }
}

/// The most bytes that the GPU's tensors took during `action`, above what they took before it.
int64_t peak_gpu_bytes(const std::function<void()>& action) {
  const auto allocated = [] { return at::accelerator::getDeviceStats(0).allocated_bytes.front(); };
  at::accelerator::resetPeakStats(0);
  const int64_t before = allocated().current;
  action();
  return allocated().peak - before;
}

}  // namespace

TEST_CASE("A seed gives the same noise on a GPU as on the CPU", "[cuda]") {
  skip_without_gpu();
  const auto distribution = GENERATE(Distribution::kGaussian, Distribution::kRademacher);
  // The last has more members than a CUDA grid has rows.
  const int64_t population = GENERATE(5, 70000);
  const int64_t size = population == 5 ? 100003 : 3;
  const auto draw = [&](at::Device device) {
    const EstimatorOptions options{.population = population, .distribution = distribution};
    return Estimator({torch::zeros({size}, device), torch::zeros({64}, device)}, options)
        .directions()
        ->dense();
  };
  const auto on_gpu = draw(at::kCUDA);
  REQUIRE(on_gpu.is_cuda());
  REQUIRE(on_gpu.cpu().equal(draw(at::kCPU)));
}

TEST_CASE("Every method takes the CPU's steps on a GPU", "[cuda]") {
  skip_without_gpu();
  const auto& given = GENERATE(from_range(device_cases()));
  CAPTURE(given.name);
  require_same_descent(given, at::kCUDA);
}

TEST_CASE("An Mlp's estimate on a GPU is the CPU's", "[cuda]") {
  skip_without_gpu();
  const int probe = GENERATE(range(0, 4));
  const auto distribution = GENERATE(from_range(kDistributions));
  const auto backend = GENERATE(Backend::kFused, Backend::kTorch);
  CAPTURE(probe, distribution, backend);
  Classifier problem({60, 40, 12, 3}, 20);
  const EstimatorOptions options{.population = 30,
                                 .probe = probe_number(probe),
                                 .distribution = distribution,
                                 .backend = backend};
  const auto expected = problem.estimate(options);
  problem.move_to(at::kCUDA);
  const auto actual = problem.estimate(options);
  REQUIRE(actual.dense().is_cuda());
  REQUIRE(actual.reduced_draw == expected.reduced_draw);
  REQUIRE_FALSE(actual.looped());
  require_same_estimate(actual, expected, 1e-10);
}

TEST_CASE("The reduced draw takes repeated rows on a GPU", "[cuda]") {
  skip_without_gpu();
  Classifier problem({784, 50, 10}, 100, Activation::kRelu, at::kFloat);
  problem.inputs.slice(0, 50) = problem.inputs[0];
  const auto expected = problem.estimate({.population = 30});
  problem.move_to(at::kCUDA);
  REQUIRE(expected.reduced_draw);
  require_same_estimate(problem.estimate({.population = 30}), expected, 1e-4);
}

TEST_CASE("Guesses and independent problems on a GPU are the CPU's", "[cuda]") {
  skip_without_gpu();
  const auto name = GENERATE(from_range(kGuesses));
  const auto use =
      GENERATE(GuessUse(ControlVariate{}), GuessAlone{}, AlongGuess{}, BestStepAlongGuess{0.1});
  CAPTURE(name, use.index());
  const auto descend = [&](at::Device device) {
    const auto x = torch::linspace(1, 2, 12, at::kDouble).view({2, 6}).to(device);
    const auto quadratic = Quadratic::diagonal(x, x[0]);
    Estimator estimator(*quadratic, {.population = 3,
                                     .distribution = Distribution::kOrthogonal,
                                     .guess = guess_named(name, 0.05),
                                     .guess_use = use,
                                     .problem_dims = 1});
    optim::Adam adam(quadratic->parameters(), 1);
    for (int step = 0; step < 5; ++step) {
      adam.zero_grad();
      estimator.backward([&] { return quadratic->forward(); });
      optim::step_with_learning_rates(adam, torch::tensor({0.01, 0.1}));
    }
    return quadratic->x;
  };
  REQUIRE(relative_gap(descend(at::kCUDA), descend(at::kCPU)) < 1e-10);
}

TEST_CASE("Stock modules on a GPU match backprop", "[cuda]") {
  skip_without_gpu();
  const auto name = GENERATE(from_range(kStockModels));
  const bool dual = GENERATE(true, false);
  CAPTURE(name, dual);
  if (name == "dropout") {
    require_one_dropout_mask(at::kCUDA);  // Backprop's fused kernel draws another.
    return;
  }
  const auto model = stock_model(name, at::dtype(at::kDouble).device(at::kCUDA));
  Estimator estimator(*model.module,
                      {.population = 3, .probe = dual ? Probe(Dual{}) : Antithetic{.sigma = 1e-6}});
  const auto slopes =
      estimator.directions()->project(backprop(model.loss(), model.module->parameters()));
  // For ES, rounding over sigma is 1e-10 and the bias is of order sigma squared.
  REQUIRE(relative_gap(estimator.estimate(model.loss()).slopes, slopes) < (dual ? 1e-10 : 1e-7));
}

TEST_CASE("Stock modules on a GPU match float64 in float32 and bfloat16", "[cuda]") {
  skip_without_gpu();
  // Only these dtypes reach cuDNN's recurrent layers, and the flash and cuDNN kernels of attention.
  const auto dtype = GENERATE(at::kFloat, at::kBFloat16);
  const auto name = GENERATE(filter([](const std::string& model) { return model != "dropout"; },
                                    from_range(kStockModels)));
  const bool dual = GENERATE(true, false);
  const bool batched = GENERATE(true, false);
  CAPTURE(dtype, name, dual, batched);
  const Probe probe = dual ? Probe(Dual{}) : Antithetic{.sigma = dtype == at::kFloat ? 1e-3 : 0.05};
  const auto estimate = [&](at::TensorOptions options) {
    const auto model = stock_model(name, options);
    return Estimator(*model.module, {.population = 32, .probe = probe, .batched = batched})
        .estimate([&] { return model.output().to(at::kDouble).sin().sum(); });
  };
  const auto actual = estimate(at::dtype(dtype).device(at::kCUDA));
  CAPTURE(actual.loop_reason);
  REQUIRE(actual.looped() == !batched);
  // FG keeps cuDNN's default of TF32, which has 11 bits. bfloat16 has 8, and ES divides by sigma.
  REQUIRE(relative_gap(actual.slopes, estimate(at::kDouble).slopes) <
          (dtype == at::kFloat ? 5e-3 : 0.15));
}

TEST_CASE("Awkward models on a GPU have backprop's slopes and state", "[cuda]") {
  skip_without_gpu();
  const auto name = GENERATE(from_range(awkward_model_names()));
  const auto path = GENERATE(from_range(awkward_paths()));
  CAPTURE(name, path);
  if (name == "dropout, transposed") {
    // Backprop's fused kernel draws another mask, so this compares with backprop under our own.
    AwkwardModel model(name, at::kCUDA);
    const Probe probe = path.starts_with("FG") ? Probe(Dual{}) : OneSided{.sigma = 1e-7};
    REQUIRE(check(Estimator(model, {.probe = probe, .batched = !path.ends_with("looped")}),
                  [&] { return model.loss(); }, {.tolerance = 1e-4})
                .agrees());
  } else {
    require_like_backprop(name, path, at::kCUDA);
  }
}

TEST_CASE("Neither TF32 nor autocast rounds ES on an Mlp", "[cuda]") {
  skip_without_gpu();
  Classifier problem({784, 128, 10}, 64, Activation::kTanh, at::kFloat);
  problem.move_to(at::kCUDA);
  const auto backend = GENERATE(Backend::kFused, Backend::kTorch);
  // A plain pass takes cuBLASLt, which has a switch of its own.
  const EstimatorOptions options{.population = 32,
                                 .probe = OneSided{.sigma = 1e-4},
                                 .backend = backend,
                                 .batched = GENERATE(true, false)};
  const auto expected = problem.estimate(options);
  const auto restore = c10::make_scope_exit([] { at::globalContext().setAllowTF32CuBLAS(false); });
  at::globalContext().setAllowTF32CuBLAS(true);
  REQUIRE(problem.estimate(options).dense().equal(expected.dense()));
  if (backend == Backend::kFused) {
    const Autocast autocast(at::kCUDA);
    REQUIRE(problem.estimate(options).dense().equal(expected.dense()));
  }
}

TEST_CASE("cuDNN does not round ES on a convolution to TF32", "[cuda]") {
  skip_without_gpu();
  torch::manual_seed(1);
  nn::Conv2d layer(64, 64, 3);
  layer->to(at::kCUDA);
  const auto images = torch::randn({8, 64, 16, 16}, at::kCUDA);
  const auto loss = [&] { return layer(images).to(at::kDouble).sin().sum(); };
  const Estimator estimator(*layer,
                            {.probe = Antithetic{.sigma = 1e-6}, .batched = GENERATE(true, false)});
  // The weights are near 0.02, where the values of TF32 lie 15 sigma apart.
  const auto report = check(estimator, loss);
  CAPTURE(report);
  REQUIRE(report.agrees());
  REQUIRE(at::globalContext().allowTF32CuDNN());
}

TEST_CASE("A step on another stream takes the CPU's steps", "[cuda]") {
  skip_without_gpu();
  const at::Device gpu(at::kCUDA, 0);
  const auto matrix = torch::ones({4096, 4096}, gpu);
  torch::cuda::synchronize();
  const c10::StreamGuard guard(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(gpu));
  auto given = GENERATE(from_range(estimator_cases()));
  CAPTURE(given.name);
  // The default stream is kept busy, so that any kernel sent there would come too late.
  given.start = [&, start = given.start](at::Device device) {
    Descent descent = start(device);
    descent.step = [&, step = descent.step] {
      {
        const c10::StreamGuard busy(c10::Stream(c10::Stream::DEFAULT, gpu));
        REQUIRE(matrix.mm(matrix).defined());
      }
      step();
    };
    return descent;
  };
  require_same_descent(given, gpu);
}

TEST_CASE("FG on cuDNN's flat recurrent weights stays within the memory budget", "[cuda]") {
  skip_without_gpu();
  nn::LSTM lstm(nn::LSTMOptions(256, 256).num_layers(4));
  lstm->to(at::kCUDA);
  REQUIRE(lstm->parameters().front().is_alias_of(lstm->parameters().back()));
  const auto sequence = torch::randn({3, 2, 256}, at::kCUDA);
  const auto loss = [&] { return std::get<0>(lstm(sequence)).sum(); };
  constexpr int64_t kBudget = int64_t{256} << 20;
  Estimator estimator(*lstm, {.population = 32, .memory_budget = kBudget});
  estimator.estimate(loss);  // The libraries take their workspaces.
  REQUIRE(peak_gpu_bytes([&] { REQUIRE_FALSE(estimator.estimate(loss).looped()); }) < kBudget);
}

TEST_CASE("A GPU that runs out of memory halves the chunk, and shrinks the budget", "[cuda]") {
  skip_without_gpu();
  const at::Device gpu(at::kCUDA, 0);
  constexpr int64_t kLeft = int64_t{1} << 30;
  const auto release = c10::make_scope_exit([] { at::accelerator::emptyCache(); });
  at::accelerator::emptyCache();
  const auto ballast = torch::empty({detail::free_memory(gpu).value_or(0) - kLeft},
                                    at::dtype(at::kByte).device(gpu));
  REQUIRE(detail::Chunking{}.budget(gpu) <= kLeft / 2);

  const auto x = torch::ones({1}, gpu);
  const auto wide = torch::ones({kLeft / 64}, gpu);
  const auto estimate =
      Estimator({x},
                {.population = 64, .distribution = Distribution::kRademacher, .chunk_size = 64})
          .estimate([&] { return (x * wide).mean(); });
  REQUIRE(estimate.loop_reason.empty());
  REQUIRE_THAT(estimate.dense().item<double>(), WithinRel(1, 1e-5));
}

}  // namespace fwdgrad::testing
