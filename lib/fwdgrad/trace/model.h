// What an estimator knows of the model that it serves, apart from its parameters.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace fwdgrad::detail {

/// What `LossRunner` has learned of a closure. It holds only for runs with one `Fingerprint`.
struct LossHabits {
  /// Whether `audit_loss` has passed the closure.
  bool audited = false;
  /// Whether the loss reads a parameter where the interposer cannot see, as on another thread.
  bool reads_unseen = false;
  /// Whether a step has shown that the loss repeats well enough for the method.
  bool repeats = false;
  /// Whether the loss was last seen to write to a trainable parameter.
  bool writes_weights = false;
  /// Whether the loss differentiates something itself, and so needs a real backward graph.
  bool needs_graph = false;

  /// Returns whether `error` is the first sign that the loss needs a graph. If so, the run can be
  /// tried again.
  bool learns_of_graph(std::string_view error) {
    return misses_graph(error) && !std::exchange(needs_graph, true);
  }
  static bool misses_graph(std::string_view error) {
    return error.find("require grad") != std::string_view::npos ||
           error.find("requires_grad=False") != std::string_view::npos;
  }
};

struct Model {
  /// For each parameter: its name in the module, or its place in a list.
  std::unordered_map<const c10::TensorImpl*, std::string> names{};
  /// Whether the parameters came as a list of tensors, and not with a module.
  bool is_list = false;
  std::vector<at::Tensor> buffers{};
  std::shared_ptr<const torch::jit::Module> script{};
  /// Set if modules' attributes can be listed, as in TorchScript and Python. It returns a
  /// function that gives them the values that they have now, and returns whether any had changed.
  std::function<std::function<bool()>()> note_attributes{};
  /// Set if the closure's language frees some tensors only when it collects its garbage.
  std::function<void()> collect_garbage{};
  /// Stands for any mode of the model that its operators may not show, such as Python's flags
  /// `training`, and its hooks.
  int64_t mode = 0;
  /// It is told when an estimate takes a slower or noisier way than the options ask for.
  std::function<void(const std::string&)> warn = [](const std::string& /*message*/) {};

  /// Those of the latest step, which the next step assumes until its first run has ended.
  LossHabits habits{};
  std::unordered_map<uint64_t, LossHabits> habits_by_fingerprint{};
  int64_t steps_since_audit = 0;
  /// Whether any run has computed in 16 bits.
  bool met_16_bits = false;
  /// Each stands for a test that a run with some `Trace::fingerprint` has passed.
  std::unordered_set<uint64_t> passed_tests{};

  // These three only predict the next run, to save a pass. That run checks them.
  /// If the latest batched pass took so little memory that the next need not be measured first, the
  /// bytes of its largest argument.
  std::optional<int64_t> cheap_pass_argument{};
  /// The number of the addition at which the residual stream last ended.
  int64_t stream_end = -1;
  /// The number of examples in the latest batch whose activations were perturbed.
  int64_t examples = 0;

  /// A shared parameter keeps the first name that it is given.
  void name(const at::Tensor& parameter, const std::string& label) {
    names.try_emplace(parameter.unsafeGetTensorImpl(), label);
  }

  [[nodiscard]] const std::string& name_of(const at::Tensor& parameter) const {
    return names.at(parameter.unsafeGetTensorImpl());
  }
};

}  // namespace fwdgrad::detail
