#include "fwdgrad/estimator/noise_state.h"

#include <torch/serialize/archive.h>

#include <algorithm>

#include "fwdgrad/noise/guided.h"
#include "fwdgrad/runtime/copies.h"

namespace fwdgrad::detail {

void undo_on_throw(LearningNoise& noise, const std::function<void()>& work) {
  auto before = copies_of(noise.state());
  try {
    work();
  } catch (...) {
    noise.set_state(std::move(before));
    throw;
  }
}

void save_noise(torch::serialize::OutputArchive& archive, const LearningNoise& noise) {
  const auto state = noise.state();
  archive.write("noise", c10::IValue(noise.name()));
  archive.write("noise_tensors", c10::IValue(std::ssize(state)));
  write_state(archive, state);
}

void load_noise(torch::serialize::InputArchive& archive, LearningNoise* noise,
                const std::function<void()>& load_rest) {
  // In format 1 only a guide has a state. A file without one is that of a guide with no surrogate.
  std::string name = GuidedNoise::kName;
  std::vector<at::Tensor> state(1);
  archive.try_read("surrogates", state[0], /*is_buffer=*/true);
  if (c10::IValue value; archive.try_read("noise", value)) {
    name = value.toStringRef();
    archive.read("noise_tensors", value);
    state = read_state(archive, value.toInt());
  }

  const bool has_state = std::ranges::any_of(state, &at::Tensor::defined);
  if (noise == nullptr) {
    TORCH_CHECK_VALUE(!has_state, "fwdgrad::Estimator: the file holds the state of ", name,
                      ", but this estimator has no guide and no other noise that learns.");
    load_rest();
    return;
  }
  TORCH_CHECK_VALUE(name == noise->name(), "fwdgrad::Estimator: this estimator's noise is ",
                    noise->name(), ", but the file holds ",
                    has_state ? "the state of " + name : "no state of that noise", ".");
  undo_on_throw(*noise, [&] {
    noise->set_state(std::move(state));
    load_rest();
  });
}

}  // namespace fwdgrad::detail
