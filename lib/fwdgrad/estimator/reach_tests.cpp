#include "fwdgrad/estimator/reach_tests.h"

#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/trace/layer_visitor.h"

namespace fwdgrad::detail {

bool ReachTests::keeps_examples_apart(const Chosen& chosen) const {
  auto& passed = loss.runner.model().passed_tests;
  const uint64_t id = id_of("examples apart");
  return passed.contains(id) ||
         (noise_stays_within(credit.example_sets(), chosen) && passed.insert(id).second);
}

bool ReachTests::credit_is_unbiased() const {
  const Chosen all = [](const LayerUse& /*use*/) { return true; };
  // The proof cannot follow values that leave LibTorch, so it counts only after one test.
  auto& passed = loss.runner.model().passed_tests;
  const uint64_t id = id_of("unbiased");
  if (!(examples_are_apart && passed.contains(id)) &&
      !noise_stays_within(credit.example_sets(), all)) {
    return false;
  }
  passed.insert(id);
  return credit.unit() != LossCredit::Unit::kToken ||
         noise_stays_within(credit.later_token_sets(), all);
}

bool ReachTests::noise_stays_within(const at::Tensor& sets, const Chosen& chosen) const {
  const auto placed = sets.to(clean.device(), sets.scalar_type(), /*non_blocking=*/true);
  const auto holds = placed.new_ones({}, at::kBool);
  for (const auto& moved : placed.unsqueeze(2).unbind()) {
    LayerVisitor shifter(trace, [&](size_t i, const Call& call) {
      if (const LayerUse& use = trace.uses()[i]; chosen(use)) {
        const Stream stream{.key = key.value, .tensor = static_cast<uint32_t>(i + 1)};
        const auto noise = noise_tensor(stream, 1, use.result.size(), moved.device());
        add_to_output(call, noise.view({credit.count(), -1}).mul_(moved).to(use.result.dtype));
      }
    });
    try {
      const auto shifted = loss.run([&](Interposer& interposer) { interposer.taps = {&shifter}; });
      const auto stayed = shifted.isclose(clean, /*rtol=*/1e-5, /*atol=*/1e-7, /*equal_nan=*/true);
      holds.logical_and_(stayed.reshape({credit.count(), -1}).logical_or(moved).all());
    } catch (const c10::ValueError&) {
      return false;  // The shift made the closure run other layers, which affects every example.
    }
    // Only a CPU stops at the first failure. Asking any other device would make the host wait.
    if (holds.is_cpu() && !holds.item<bool>()) {
      return false;
    }
  }
  return holds.item<bool>();
}

uint64_t ReachTests::id_of(std::string_view name) const {
  return c10::get_hash(name, trace.fingerprint(), loss.shape);
}

}  // namespace fwdgrad::detail
