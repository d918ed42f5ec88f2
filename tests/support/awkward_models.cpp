#include "support/awkward_models.h"

#include <ATen/CPUGeneratorImpl.h>

#include <map>
#include <utility>

namespace fwdgrad::testing {
namespace {

using Net = AwkwardModel;

at::Tensor transposed(const at::Tensor& values) { return values.transpose(1, 2); }

const std::map<std::string, Net::Twist> kTwists = {
    // The closure changes something.
    {"a buffer read after its update", [](Net& m) { return m.hidden() * m.buffer.add_(1); }},
    {"a buffer updated through data()",
     [](Net& m) {
       m.buffer.data().mul_(0.9).add_(0.1);
       return m.hidden() * m.buffer;
     }},
    {"a buffer given to set_data",
     [](Net& m) {
       auto next = m.hidden() + m.buffer;
       m.buffer.set_data(next[0][0].detach().clone());
       return next;
     }},
    {"a frozen weight that is averaged", [](Net& m) { return m.hidden() * m.teacher.mul_(0.9); }},
    {"an input changed in place", [](Net& m) { return m.first(torch::leaky_relu_(m.input, 0.2)); }},
    {"a hidden state updated in place",
     [](Net& m) {
       auto next = m.hidden() + m.memory;
       m.memory.copy_(next.detach());
       return next;
     }},
    {"a cache written by slices",
     [](Net& m) {
       m.memory[0][1].add_(1);
       return m.hidden() * m.memory;
     }},
    {"a cache that grows in place",
     [](Net& m) { return m.hidden() * m.memory.resize_({m.memory.numel() + 1}).fill_(0.1).sum(); }},
    {"an index that advances",
     [](Net& m) {
       m.position.add_(1);
       return m.hidden() * m.buffer.index({m.position});
     }},
    {"running statistics that are read back",
     [](Net& m) {
       auto normal = torch::batch_norm(m.memory.flatten(0, 1), {}, {}, m.buffer, m.spread,
                                       /*training=*/true, 0.5, 1e-5, /*cudnn_enabled=*/false);
       return (m.hidden() * m.buffer) + normal.view({2, 3, 4});
     }},
    {"a generator of its own",
     [](Net& m) { return m.hidden() * torch::randn({4}, m.generator).to(m.input); }},
    {"a sparse buffer that decays",
     [](Net& m) { return m.hidden() * m.sparse.mul_(0.5).to_dense(); }},
    {"a sum by index_put_",
     [](Net& m) {
       m.memory.index_put_({m.position}, m.spread, /*accumulate=*/true);
       return m.hidden() * m.memory;
     }},
    {"an output that is kept", [](Net& m) { return m.kept = m.hidden(); }},
    {"a view of a weight that is kept",
     [](Net& m) {
       m.kept = m.table.detach().t();
       return m.hidden() + m.table[0];
     }},
    {"a cache made on first use",
     [](Net& m) {
       m.kept = m.kept.numel() > 0 ? m.kept : m.buffer.cos();
       return m.hidden() * m.kept;
     }},

    {"a cache enlarged in the first call",
     [](Net& m) {
       if (!m.initialised) {
         m.kept.set_data(m.buffer.cos());
         m.initialised = true;
       }
       return m.hidden() * m.kept;
     }},
    {"once, a buffer filled beside one that advances",
     [](Net& m) {
       if (!std::exchange(m.initialised, true)) {
         m.spread.fill_(3);
       }
       return m.hidden() * m.spread * m.buffer.add_(1);
     }},

    // It changes a trainable parameter.
    {"weights initialised once",
     [](Net& m) {
       if (!m.initialised) {
         m.first->bias.data().fill_(0.3);
         m.initialised = true;
       }
       return m.hidden();
     }},
    {"weights clamped",
     [](Net& m) {
       {
         const at::NoGradGuard no_graph;
         m.first->weight.clamp_(-0.2, 0.2);
       }
       return m.hidden();
     }},
    {"weights shrunk through data()",
     [](Net& m) {
       m.first->weight.data().mul_(0.5);
       return m.hidden();
     }},
    {"weights given to set_data",
     [](Net& m) {
       m.first->weight.set_data(m.first->weight.data() / m.first->weight.data().abs().sum());
       return m.hidden();
     }},
    {"weights of an embedding with max_norm",
     [](Net& m) {
       return m.hidden() +
              nn::functional::embedding(m.tokens, m.table,
                                        nn::functional::EmbeddingFuncOptions().max_norm(1));
     }},

    // Random numbers go by a tensor's order in memory.
    {"dropout, transposed",
     [](Net& m) { return transposed(torch::dropout(transposed(m.hidden()), 0.5, true)); }},
    {"dropout in place, transposed",
     [](Net& m) {
       auto values = transposed(m.hidden() * 2);
       return transposed(torch::dropout_(values, 0.5, true));
     }},
    {"dropout of the alpha kind, transposed",
     [](Net& m) { return transposed(torch::alpha_dropout(transposed(m.hidden()), 0.5, true)); }},
    {"dropout by hand, transposed",
     [](Net& m) {
       const auto values = transposed(m.hidden());
       return transposed(values * torch::empty_like(values).bernoulli_(0.5) *
                         torch::randn_like(values).mul_(2));
     }},

    // It depends on how it is run.
    {"a branch on the grad mode",
     [](Net& m) { return m.hidden() * (at::GradMode::is_enabled() ? 1 : 2); }},
    {"a view that needs the parameter's strides",
     [](Net& m) { return m.hidden() * m.table.t().view(-1).slice(0, 2, 6); }},
    {"parameters that share one block", [](Net& m) { return m.hidden(); }},

    // Only LibTorch's backward pass knows of these options.
    {"an embedding with padding",
     [](Net& m) { return m.hidden() + torch::embedding(m.table, m.tokens, /*padding_idx=*/0); }},
    {"an embedding with padding, of transposed tokens",
     [](Net& m) {
       return m.hidden() + torch::embedding(m.table, m.tokens.t(), 0).view({2, 3, 4});
     }},
    {"an embedding scaled by frequency",
     [](Net& m) { return m.hidden() + torch::embedding(m.table, m.tokens, 0, true); }},
};

constexpr double kAwkwardSigma = 1e-7;

EstimatorOptions awkward_options(const std::string& path) {
  EstimatorOptions options{.population = path.ends_with("one direction") ? 1 : 3,
                           .batched = !path.ends_with("looped")};
  if (path == "FG, in chunks") {
    options.chunk_size = 2;  // Then no plain pass comes first, to measure the activations.
  } else if (path == "one-sided") {
    options.probe = OneSided{.sigma = kAwkwardSigma};
  } else if (!path.starts_with("FG")) {
    options.probe = Antithetic{.sigma = kAwkwardSigma};
  }
  if (path.ends_with("activations")) {
    // With more directions than the layers have outputs, their projection is the gradient itself.
    options.population = 96;
    options.rule = Projection{};
    options.perturb = Perturb::kActivations;
  }
  return options;
}

/// By backprop, for each trainable parameter.
std::vector<at::Tensor> gradients_of(Net& model) {
  model.zero_grad();
  model.loss().backward();
  std::vector<at::Tensor> gradients;
  for (const auto& parameter : model.parameters()) {
    if (parameter.requires_grad()) {
      gradients.push_back(parameter.grad().defined() ? parameter.grad() : 0 * parameter.detach());
    }
  }
  return gradients;
}

Estimate ask_and_tell(Estimator& estimator, Net& model) {
  const auto candidates = estimator.ask();
  std::vector<double> losses(candidates.size());
  for (int64_t i = 0; i < candidates.size(); ++i) {
    losses[i] = candidates.evaluate(i, [&] { return model.loss().item<double>(); });
  }
  return estimator.tell(candidates, losses);
}

}  // namespace

AwkwardModel::AwkwardModel(const std::string& twist_name, at::Device device)
    : input(torch::randn({2, 3, 3}).to(device, at::kDouble)),
      tokens(torch::tensor({{0, 1, 1}, {2, 0, 1}}).to(device)),
      position(tokens.new_zeros({1})),
      memory(torch::randn({2, 3, 4}).to(input)),
      sparse(input.new_ones({4}).to_sparse()),
      kept(input.new_empty({0})),
      generator(at::make_generator<at::CPUGeneratorImpl>(1)),
      twist(kTwists.at(twist_name)) {
  to(device, at::kDouble);
  if (twist_name.ends_with("strides")) {
    table.set_data(table.detach().t().contiguous().t());
  } else if (twist_name.ends_with("block")) {
    const auto block = flat_copy({first->weight, first->bias});
    first->weight.set_data(block.slice(0, 0, 12).view({4, 3}));
    first->bias.set_data(block.slice(0, 12));
  }
}

at::Tensor AwkwardModel::state() {
  auto all = parameters();
  all.insert(all.end(), {buffer, spread, input, position.to(input), memory, sparse.to_dense(), kept,
                         torch::rand({1}, generator).to(input), torch::rand({1}).to(input)});
  return flat_copy(all);
}

std::vector<std::string> awkward_model_names() {
  std::vector<std::string> names;
  names.reserve(kTwists.size());
  for (const auto& [name, twist] : kTwists) {
    names.push_back(name);
  }
  return names;
}

std::vector<std::string> awkward_paths() {
  return {"FG, one direction", "FG, in chunks", "FG, batched", "FG, looped",
          "FG, activations",   "ES, batched",   "ES, looped",  "ES, activations",
          "one-sided",         "lean",          "ask and tell"};
}

void require_like_backprop(const std::string& model_name, const std::string& path,
                           at::Device device) {
  // Each candidate is evaluated on its own, so a write to a weight changes only that candidate, and
  // nothing shows that the first one's write to a buffer was the only one.
  if (path == "ask and tell" &&
      (model_name.starts_with("weights") || model_name.starts_with("once"))) {
    return;
  }
  torch::manual_seed(1);
  Net twin(model_name, device);
  torch::manual_seed(1);
  Net model(model_name, device);
  const Objective loss = [&] { return model.loss(); };
  const auto options = awkward_options(path);
  Estimator estimator(model, options);
  const auto lean = path == "lean" ? std::make_unique<optim::LeanES>(model, 0, options) : nullptr;
  // One-sided slopes are out by about sigma, and the others by rounding over sigma. Ask and tell
  // leaves the state of its last candidate, which is sigma away.
  const double tolerance = path.starts_with("FG") ? 1e-9 : 1e-4;

  for (uint64_t step = 0; step < 2; ++step) {
    CAPTURE(step);
    torch::manual_seed(step);
    const auto gradients = gradients_of(twin);
    const auto expected_state = twin.state();

    torch::manual_seed(step);
    estimator.set_step(step);
    if (path.ends_with("activations")) {
      // The first parameter is a table, which in most of the models is in no layer.
      const auto estimate = estimator.estimate(loss);
      const auto& estimated = estimate.gradients;
      const auto skipped = std::ranges::count(estimate.with_weight_noise, 0);
      REQUIRE(relative_gap(flat_copy({estimated.begin() + skipped, estimated.end()}),
                           flat_copy({gradients.begin() + skipped, gradients.end()})) < tolerance);
    } else {
      const auto expected = estimator.directions()->project(flat_copy(gradients));
      Estimate estimate;
      if (path == "ask and tell") {
        estimate = ask_and_tell(estimator, model);
      } else {
        estimate = lean ? lean->descend(loss) : estimator.estimate(loss);
      }
      REQUIRE(relative_gap(estimate.slopes, expected) < tolerance);
    }
    REQUIRE(relative_gap(model.state(), expected_state) < (path == "ask and tell" ? 1e-5 : 1e-14));
  }
}

}  // namespace fwdgrad::testing
