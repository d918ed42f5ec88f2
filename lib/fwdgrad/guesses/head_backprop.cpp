#include "fwdgrad/guesses/head_backprop.h"

namespace fwdgrad {
namespace {

constexpr std::string_view kHeadBackpropName = "fwdgrad::HeadBackpropGuess";

}  // namespace

at::Tensor HeadBackpropGuess::predict(const GuessContext& context) {
  TORCH_CHECK_VALUE(context.stream_gradient.defined(), kHeadBackpropName,
                    ": it must itself be the estimator's guess, with Perturb::kActivations.");
  return context.stream_gradient;
}

void HeadBackpropGuess::save(torch::serialize::OutputArchive& archive) const {
  ArchiveHeader{.name = kHeadBackpropName}.write(archive);
}

void HeadBackpropGuess::load(torch::serialize::InputArchive& archive) {
  ArchiveHeader{.name = kHeadBackpropName}.check(archive);
}

}  // namespace fwdgrad
