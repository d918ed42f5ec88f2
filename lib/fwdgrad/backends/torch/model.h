// What an estimator knows of the model that it serves, apart from its parameters.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace fwdgrad::detail {

struct Model {
  /// For each parameter: its name in the module, or its place in a list.
  std::unordered_map<const c10::TensorImpl*, std::string> names{};
  /// Whether the parameters came as a list of tensors, and not with a module.
  bool is_list = false;
  std::vector<at::Tensor> buffers{};
  std::shared_ptr<const torch::jit::Module> script{};
  /// Set if the module's attributes can be listed, as in TorchScript and Python. It returns a
  /// function that gives them the values that they have now, and returns whether any had changed.
  std::function<std::function<bool()>()> note_attributes{};
  /// Set if the closure's language frees some tensors only when it collects its garbage.
  std::function<void()> collect_garbage{};
  /// Whether FG takes what the closure computes with gradients off as a constant, as backprop does.
  bool honours_no_grad = false;
  /// If set, it is told when an estimate takes a slower or noisier way than the options ask for.
  std::function<void(const std::string&)> warn{};

  /// Whether a step has shown that the loss repeats well enough for finite differences.
  bool loss_repeats = false;
  /// Whether the loss was last seen to write to a trainable parameter.
  bool loss_writes_weights = false;
  /// Whether a run has just been stopped at such a write, which was not expected.
  bool write_was_stopped = false;
  /// Whether this step's activations must be perturbed again, in the basic layers alone.
  bool needs_basic_layers = false;
  /// Whether the loss differentiates something itself, and so needs a real backward graph.
  bool loss_needs_graph = false;
  /// If the latest batched pass took so little memory that the next need not be measured first, the
  /// bytes of its largest argument.
  std::optional<int64_t> cheap_pass_argument{};
  /// Describes the run that last passed every test of which losses its activations reach.
  std::vector<int64_t> tested_run{};
  /// Describes the run in which every layer was last shown to have its examples first.
  std::vector<int64_t> ordered_run{};
  /// As in `ResidualStream`.
  int64_t stream_end = -1;

  /// Returns whether `error` is the first sign that the loss needs a graph. If so, the run can be
  /// tried again.
  bool learns_of_graph(std::string_view error) {
    return misses_graph(error) && !std::exchange(loss_needs_graph, true);
  }

  static bool misses_graph(std::string_view error) {
    return error.find("require grad") != std::string_view::npos ||
           error.find("requires_grad=False") != std::string_view::npos;
  }

  /// A shared parameter keeps the first name that it is given.
  void name(const at::Tensor& parameter, const std::string& label) {
    names.try_emplace(parameter.unsafeGetTensorImpl(), label);
  }

  [[nodiscard]] const std::string& name_of(const at::Tensor& parameter) const {
    return names.at(parameter.unsafeGetTensorImpl());
  }
};

}  // namespace fwdgrad::detail
