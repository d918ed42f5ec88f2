#include "fwdgrad/fused/recogniser.h"

#include <c10/core/AutogradState.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "fwdgrad/fused/perceptron_form.h"
#include "fwdgrad/operators/operator_facts.h"

namespace fwdgrad::detail {
namespace {

/// A closure may also use these on values that depend on the parameters, as to keep its accuracy.
/// Like those that have a rule, they return only tensors, whose shapes show nothing of the values.
constexpr std::array<std::string_view, 10> kBystanders{"add", "argmax", "copy", "detach",  "eq",
                                                       "gt",  "max",    "ne",   "softmax", "topk"};

const c10::StorageImpl* block_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

class Recogniser final : public Tap {
 public:
  explicit Recogniser(at::TensorList parameters) : parameters_(parameters) {}

  void start() override {
    declined_ = false;
    dependent_.clear();
    for (const auto& parameter : parameters_) {
      mark_dependent(parameter);
    }
  }

  /// The runner must not find the run's tensors still held, or it would take them for kept state.
  void finish() override { dependent_.clear(); }

  void see(const Call& call) override {
    // A perceptron makes a few blocks of memory a layer. A long unroll's must not all be held.
    const bool too_long = dependent_.size() > (3 * parameters_.size()) + 24;
    if (!declined_ && (too_long || !follow(call))) {
      declined_ = true;
      dependent_.clear();
    }
  }

  /// Returns the perceptron whose loss `tensor` is, if that is proved. Ask before the run finishes.
  [[nodiscard]] std::optional<PerceptronBatch> perceptron_of(const at::Tensor& tensor) const {
    const Form* form = tensor.defined() && is_ordinary(tensor) ? form_of(tensor) : nullptr;
    if (form == nullptr || form->stage != Form::Stage::kTerms || tensor.numel() != 1) {
      return std::nullopt;
    }
    PerceptronBatch batch = form->batch;
    batch.parameters = parameters_.vec();
    return batch;
  }

 private:
  /// `set_data` can give a tensor other entries with no operator that a tap sees, so this also
  /// notes where they were.
  struct Known {
    at::Tensor tensor;
    at::Tensor entries;
    Form form;
  };

  /// Memory that depends on the parameters. It is held, so that its address is not used again.
  struct Block {
    c10::Storage storage;
    std::vector<Known> known{};
  };

  Block& mark_dependent(const at::Tensor& tensor) {
    return dependent_.try_emplace(block_of(tensor), Block{.storage = tensor.storage()})
        .first->second;
  }

  [[nodiscard]] const Form* form_of(const at::Tensor& tensor) const {
    const auto block = dependent_.find(block_of(tensor));
    if (block == dependent_.end()) {
      return nullptr;
    }
    const auto& known = block->second.known;
    const auto found = std::ranges::find_if(known, [&](const Known& each) {
      return each.tensor.is_same(tensor) && each.entries.sizes() == tensor.sizes() &&
             each.entries.strides() == tensor.strides() &&
             each.entries.storage_offset() == tensor.storage_offset();
    });
    return found == known.end() ? nullptr : &found->form;
  }

  [[nodiscard]] Operand operand_of(const c10::IValue& value) const {
    Operand operand{.value = &value,
                    .form = holds_tensor(value) ? form_of(value.toTensor()) : nullptr,
                    .constant = true};
    for_each_tensor({&value, 1}, [&](const at::Tensor& tensor) {
      operand.constant &= !dependent_.contains(block_of(tensor));
    });
    return operand;
  }

  /// Notes what the call's results are. Returns false if it can no longer tell what depends on
  /// what.
  bool follow(const Call& call) {
    bool ordinary = true;
    const auto inspect = [&](const at::Tensor& tensor) { ordinary &= is_ordinary(tensor); };
    for_each_tensor(call.arguments, inspect);
    for_each_tensor(call.results, inspect);
    if (!ordinary) {
      return false;
    }
    std::vector<Operand> operands;
    for (const auto& argument : call.arguments) {
      operands.push_back(operand_of(argument));
    }
    // Python's mse_loss calls broadcast_tensors, which returns its arguments or views of them.
    if (std::ranges::all_of(operands, &Operand::constant) ||
        call.facts.name == "aten::broadcast_tensors") {
      return true;
    }

    constexpr std::string_view kPrefix = "aten::";
    if (!call.facts.name.starts_with(kPrefix) || writes_to_out(call)) {
      return false;
    }
    auto name = std::string_view(call.facts.name).substr(kPrefix.size());
    const bool in_place = name.ends_with('_');
    name.remove_suffix(in_place ? 1 : 0);
    if (!has_form_rule(name) && std::ranges::find(kBystanders, name) == kBystanders.end()) {
      return false;
    }
    note_results(call, name, operands, in_place);
    return true;
  }

  static bool writes_to_out(const Call& call) {
    bool writes = false;
    for_each_tensor(call.results, [&](const at::Tensor& result) {
      for_each_tensor(call.arguments.subspan(1),
                      [&](const at::Tensor& argument) { writes |= argument.is_same(result); });
    });
    return writes;
  }

  void note_results(const Call& call, std::string_view name, std::span<const Operand> operands,
                    bool in_place) {
    // Tangents are off where FG takes a result as a constant, or by a custom function's own rule.
    const bool differentiated = c10::AutogradState::get_tls_state().get_fw_grad_mode();
    for_each_tensor(call.results, [&](const at::Tensor& result) {
      auto form = differentiated ? form_of_result({.name = name,
                                                   .operands = operands,
                                                   .result = result,
                                                   .parameters = parameters_})
                                 : std::nullopt;
      Block& block = mark_dependent(result);
      if (in_place) {
        block.known.clear();
      }
      if (form) {
        block.known.push_back(
            {.tensor = result, .entries = result.alias(), .form = std::move(*form)});
      }
    });
  }

  at::TensorList parameters_;
  std::unordered_map<const c10::StorageImpl*, Block> dependent_;
  bool declined_ = false;
};

}  // namespace

bool shaped_like_perceptron(at::TensorList parameters) {
  const auto dtype = parameters.front().scalar_type();
  const auto suits = [&](const at::Tensor& each) {
    return each.scalar_type() == dtype && is_ordinary(each);
  };
  bool fits = parameters.size() % 2 == 0 && (dtype == at::kFloat || dtype == at::kDouble) &&
              std::ranges::all_of(parameters, suits);
  for (size_t i = 0; fits && i < parameters.size(); i += 2) {
    const at::Tensor& weight = parameters[i];
    fits = weight.dim() == 2 && parameters[i + 1].sizes() == weight.sizes().slice(0, 1) &&
           (i == 0 || weight.size(1) == parameters[i - 2].size(0));
  }
  return fits;
}

std::optional<PerceptronBatch> recognise_perceptron(LossRunner& runner, const Closure& loss,
                                                    at::TensorList parameters) {
  Recogniser recogniser(parameters);
  std::optional<PerceptronBatch> batch;
  const auto followed = [&] {
    auto returned = loss();
    batch = recogniser.perceptron_of(returned);
    return returned;
  };
  runner.run(followed, [&](Interposer& interposer) { interposer.taps.push_back(&recogniser); });
  return batch;
}

}  // namespace fwdgrad::detail
