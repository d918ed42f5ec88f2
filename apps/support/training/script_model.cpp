#include "apps/support/training/script_model.h"

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "apps/support/report/file_contents.h"
#include "apps/support/training/archive_check.h"

namespace fwdgrad::apps {
namespace {

constexpr uintmax_t kMaxModelBytes = uintmax_t{4} << 30;

/// The interpreter's errors end with their cause, after a traceback.
std::string cause_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  std::string_view text = own != nullptr ? own->what_without_backtrace() : error.what();
  if (const auto last = text.rfind("Error: "); last != std::string_view::npos) {
    text.remove_prefix(last + std::string_view("Error: ").size());
  }
  return std::string(text.substr(0, text.find('\n')));
}

/// Shares a TorchScript module's tensors.
class ScriptModule : public torch::nn::Module {
 public:
  explicit ScriptModule(torch::jit::Module script) : script_(std::move(script)) {
    // The names here may hold no dots.
    for (const auto& parameter : script_.parameters()) {
      register_parameter(std::to_string(tensors_++), parameter, parameter.requires_grad());
    }
    for (const auto& buffer : script_.buffers()) {
      register_buffer(std::to_string(tensors_++), buffer);
    }
    script_.train();
  }

  void train(bool on) override {
    Module::train(on);
    script_.train(on);
  }

  at::Tensor forward(const at::Tensor& inputs) {
    // Optimised graphs drop tangents, and would set in at another step of a resumed run.
    const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
    c10::IValue output;
    try {
      output = script_.forward({inputs});
    } catch (const c10::NotImplementedError& error) {
      TORCH_CHECK_NOT_IMPLEMENTED(false, cause_of(error));
    } catch (const std::exception& error) {
      // As LibTorch's own error, it lets the estimator fall back on a loop.
      TORCH_CHECK(false, cause_of(error));
    }
    TORCH_CHECK(output.isTensor(), "it returns a ", output.tagKind(), ", not a tensor");
    return output.toTensor();
  }

  [[nodiscard]] const torch::jit::Module& script() const { return script_; }

 private:
  torch::jit::Module script_;
  int tensors_ = 0;
};

torch::jit::Module load_script(const std::string& bytes, at::Device device) {
  try {
    check_archive(bytes);
    std::istringstream stream(bytes);
    return torch::jit::load(stream, device);
  } catch (const std::exception& error) {
    const auto cause = cause_of(error);
    throw std::runtime_error(
        fmt::format("is not TorchScript that this LibTorch can load ({}). Save it with "
                    "torch.jit.script(model).save(path)",
                    cause.substr(0, cause.find(". "))));
  }
}

/// The logits of `inputs`, and then the buffers as that leaves them, in one vector.
at::Tensor response_to(const Network& network, const at::Tensor& inputs) {
  std::vector<at::Tensor> parts{network.logits(inputs).flatten().to(at::kDouble)};
  for (const auto& buffer : network.module->buffers()) {
    parts.push_back(buffer.flatten().to(at::kDouble));
  }
  return at::cat(parts).nan_to_num();
}

bool has_layers_with_modes(const torch::jit::Module& script) {
  bool found = false;
  for (const auto& layer : script.modules()) {
    const auto type = layer.type()->repr_str();
    found |=
        type.find("Dropout") != std::string::npos || type.find("BatchNorm") != std::string::npos;
  }
  return found;
}

/// State that is assigned, not changed in place, would escape the estimator and the checkpoints.
void check_attributes(const Network& network, const at::Tensor& inputs) {
  std::vector<c10::IValue> before;
  for (const auto& value : network.script->attributes()) {
    before.push_back(value);
  }
  network.logits(inputs);
  auto old = before.begin();
  for (const auto& [name, value] : network.script->named_attributes()) {
    const bool assigned = value.isTensor() ? !value.is(*old) : value.isScalar() && value != *old;
    if (assigned) {
      throw std::runtime_error(fmt::format(
          "assigns to {:?} as it runs. Keep that in a buffer, and change it in place", name));
    }
    ++old;
  }
}

}  // namespace

ScriptModel::ScriptModel(const std::filesystem::path& path, const std::vector<int64_t>& image_shape,
                         int64_t classes, at::Device device)
    : device_(device) {
  const at::NoGradGuard no_graph;
  try {
    if (!std::filesystem::is_regular_file(path)) {
      throw std::runtime_error("is not mlp, cnn or a file");
    }
    if (std::filesystem::file_size(path) > kMaxModelBytes) {
      throw std::runtime_error(fmt::format("is larger than {} GiB", kMaxModelBytes >> 30));
    }
    bytes_ = read_bytes(path);
    const int64_t pixels = c10::multiply_integers(image_shape);
    samples_ =
        at::arange(7 * pixels, at::dtype(at::kFloat).device(device)).sin().abs().view({7, -1});
    choose_input_shape(image_shape, classes);
    check_modes();
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("the model {:?} {}", path.string(), error.what()));
  }
}

uint32_t ScriptModel::checksum() const { return checksum_of(bytes_); }

Network ScriptModel::build_for(const std::vector<int64_t>& input_shape) const {
  const auto script = load_script(bytes_, device_);
  const auto module = std::make_shared<ScriptModule>(script);
  const auto parameters = module->parameters();
  const auto first = std::ranges::find_if(parameters, &at::Tensor::requires_grad);
  if (first == parameters.end()) {
    throw std::runtime_error("has no parameters to train");
  }
  Network network{
      .module = module,
      .logits = [module, input_shape, dtype = first->scalar_type()](const at::Tensor& inputs) {
        // A copy, since the model may change its input in place.
        return module->forward(inputs.view(input_shape).to(dtype, false, /*copy=*/true));
      }};
  network.script = &module->script();
  for (const auto& [name, tensor] : script.named_parameters()) {
    network.state.emplace_back(name, tensor);
  }
  for (const auto& [name, tensor] : script.named_buffers()) {
    network.state.emplace_back(name, tensor);
  }
  return network;
}

void ScriptModel::choose_input_shape(const std::vector<int64_t>& image_shape, int64_t classes) {
  std::vector<std::vector<int64_t>> shapes{{-1, samples_.size(1)}, {-1, 1}, {-1}};
  for (auto& shape : std::span(shapes).subspan(1)) {
    shape.insert(shape.end(), image_shape.begin(), image_shape.end());
  }
  std::vector<std::string> faults;
  for (const auto& shape : shapes) {
    const auto network = build_for(shape);
    const auto given = fmt::format("given [N, {}]", fmt::join(std::span(shape).subspan(1), ", "));
    try {
      const auto logits = network.logits(samples_);
      if (logits.is_floating_point() && logits.sizes().equals({samples_.size(0), classes})) {
        input_shape_ = shape;
        return;
      }
      faults.push_back(fmt::format("{} with N = {}, it returns {} {}", given, samples_.size(0),
                                   c10::toString(logits.scalar_type()), logits.sizes().vec()));
    } catch (const c10::Error& error) {
      faults.push_back(fmt::format("{}, {}", given, error.msg()));
    }
  }
  throw std::runtime_error(fmt::format("does not fit the data, which needs logits [N, {}]: {}; {}",
                                       classes, faults[0], faults[1]));
}

void ScriptModel::check_modes() {
  const auto network = build();
  check_attributes(network, samples_);
  const auto in_training = response_to(network, samples_);
  network.module->eval();
  const auto in_evaluation = response_to(network, samples_);
  // The tolerance is for a GPU, whose sums come in any order.
  const auto same = [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.allclose(b, 1e-5, 1e-6);
  };
  if (!same(in_evaluation, response_to(network, samples_))) {
    throw std::runtime_error(
        "is random, or changes its buffers, even in evaluation, as a trace of dropout or BatchNorm "
        "in training mode does. Save it with torch.jit.script, which keeps both modes");
  }
  ignores_training_mode_ =
      has_layers_with_modes(*network.script) && same(in_training, in_evaluation);
}

}  // namespace fwdgrad::apps
