#include "fwdgrad/trace/audit.h"

#include <ATen/ops/full_like.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/trace/repeat_check.h"
#include "fwdgrad/trace/swapped_values.h"

namespace fwdgrad::detail {
namespace {

/// Makes the tensors that would require gradients in backprop say so, without a graph, so that the
/// closure registers its hooks on them. Then it looks at the hooks of each tensor that is read.
class GradientHookFinder final : public Tap {
 public:
  explicit GradientHookFinder(const WeightMemory& weights) : weights_(weights) {}

  void see(const Call& call) override {
    if (!call.interposer.has_gradients_on() || call.facts.name == "aten::detach") {
      return;
    }
    std::vector<const c10::TensorImpl*> given;
    bool requires_grad = false;
    for_each_tensor(call.arguments, [&](const at::Tensor& tensor) {
      given.push_back(tensor.unsafeGetTensorImpl());
      requires_grad |= tensor.requires_grad();
      if (tensor.requires_grad() && !weights_.place_of(tensor) && changes_gradient(tensor)) {
        throw std::invalid_argument(c10::str(
            "fwdgrad::Estimator: a backward hook acts on the tensor of shape ", tensor.sizes(),
            " that the loss gives to ", call.facts.name,
            ", but no backward pass is run. Remove the hook. For FG, `x.detach() + c * (x - "
            "x.detach())` multiplies the gradient in x by c."));
      }
    });
    for_each_tensor(call.results, [&](const at::Tensor& result) {
      if (requires_grad && result.is_floating_point() && is_ordinary(result) &&
          !result.requires_grad() &&
          std::ranges::find(given, result.unsafeGetTensorImpl()) == given.end()) {
        result.set_requires_grad(true);
      }
    });
  }

 private:
  /// A hook that only watches a tensor's gradient is harmless, so those hooks are tried. A module's
  /// backward hook cannot be tried by itself.
  static bool changes_gradient(const at::Tensor& tensor) {
    const bool is_leaf = tensor.is_leaf();
    const auto& hooks =
        is_leaf ? torch::autograd::impl::hooks(tensor) : tensor.grad_fn()->tensor_pre_hooks();
    const auto changes = [&](const auto& hook) {
      // A hook that clips or drops entries leaves some sizes and signs as they are.
      return std::ranges::any_of(std::array{1e4, -1e4, 1e-4}, [&](double value) {
        const auto gradient = at::full_like(tensor, value);
        torch::autograd::variable_list gradients(is_leaf ? 1 : tensor.grad_fn()->num_inputs());
        gradients[tensor.output_nr()] = gradient.clone();
        return !(*hook)(gradients)[tensor.output_nr()].equal(gradient);
      });
    };
    return std::ranges::any_of(hooks, changes) ||
           (!is_leaf && !tensor.grad_fn()->post_hooks().empty());
  }

  const WeightMemory& weights_;
};

/// The places of the parameters to move: first those that no operator has read, and then, if
/// `also_read`, the others, as far as there is room.
std::vector<size_t> places_to_move(const Audit& audit, bool also_read) {
  std::vector<size_t> places;
  int64_t room = audit.room;
  for (const bool read : {false, true}) {
    for (size_t place = 0; (also_read || !read) && place < audit.step.weights.size(); ++place) {
      const auto bytes = static_cast<int64_t>(audit.step.weights.parameter(place).nbytes());
      if (audit.step.was_read[place] == read && (bytes <= room || (places.empty() && !read))) {
        places.push_back(place);
        room -= bytes;
      }
    }
  }
  return places;
}

/// Moves each value up or down by about a fiftieth of itself, which 16 bits can show.
at::Tensor nudged(const at::Tensor& values) {
  const auto signs = noise_tensor({.noise = NoiseKind::kSign}, 1, values.numel(), values.device());
  return values.clone().addcmul_(values.abs().add_(0.01), signs.view_as(values), 0.02);
}

/// Whether `loss` gives another value than `other`, and that is not because it never repeats.
bool differs_from(const at::Tensor& other, const Closure& loss) {
  const auto own = loss();
  return losses_differ(own, other) && !losses_differ(own, loss());
}

}  // namespace

void Audit::refuse_gradient_hooks() const {
  GradientHookFinder finder(step.weights);
  try {
    run([&](Interposer& interposer) { interposer.taps = {&finder}; });
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // A closure that backprop could not run, as one that hands its tensors to NumPy, ends here.
  }
}

bool Audit::finds_unseen_reads(bool also_read) const {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> moved;
  for (const size_t place : places_to_move(*this, also_read)) {
    parameters.push_back(step.weights.parameter(place));
    // LibTorch picks some kernels by this flag, and both runs must round alike.
    moved.push_back(
        nudged(step.weights.unperturbed(place)).requires_grad_(parameters.back().requires_grad()));
  }
  if (moved.empty()) {
    return false;
  }
  try {
    const auto through_stand_ins = run([&](Interposer& interposer) {
      for (size_t i = 0; i < moved.size(); ++i) {
        interposer.probe(parameters[i], [&stand_in = moved[i]] { return stand_in; });
      }
    });
    const SwappedValues swapped(parameters);
    for (size_t i = 0; i < moved.size(); ++i) {
      swapped.set(i, moved[i]);
    }
    return differs_from(through_stand_ins, [&] { return run({}); });
  } catch (const c10::Error&) {
    return false;  // The closure takes no stand-ins, so the step has looped over its members.
  }
}

void Audit::refuse_earlier_pointers() const {
  const auto places = places_to_move(*this, /*also_read=*/false);
  if (places.empty()) {
    return;
  }
  const auto plain = run({});
  Journal journal;
  std::vector<std::string> names;
  for (const size_t place : places) {
    const at::Tensor& values = step.weights.unperturbed(place);
    journal.note_values(values);
    values.copy_(nudged(values));
    names.push_back(step.model.name_of(step.weights.parameter(place)));
  }
  TORCH_CHECK_VALUE(!differs_from(plain, [&] { return run({}); }),
                    "fwdgrad::Estimator: the loss reads ", c10::Join(" or ", names),
                    " through an array, a pointer or a detached tensor from before the closure was "
                    "called, which no perturbation can reach. Take that inside the closure.");
}

}  // namespace fwdgrad::detail
