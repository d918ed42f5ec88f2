#include "fwdgrad/joint/closure_optimizer.h"

#include <ATen/ops/scalar_tensor.h>

#include "fwdgrad/optim/checked.h"

namespace fwdgrad::optim {
namespace {

/// LibTorch wants options for each group, but these optimisers' apply to all groups at once.
struct NoGroupOptions : torch::optim::OptimizerCloneableOptions<NoGroupOptions> {};

}  // namespace

ClosureOptimizer::ClosureOptimizer(std::string_view name, std::vector<detail::Block> blocks,
                                   uint64_t seed)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>{},
                std::make_unique<NoGroupOptions>()),
      name_(name),
      blocks_(std::move(blocks)),
      tally_{.seed = seed} {
  for (const auto& each : blocks_) {
    TORCH_CHECK_VALUE(each.size() > 0, name_, ": a list of variables is empty.");
    add_param_group(torch::optim::OptimizerParamGroup(each.tensors()));
  }
  const auto all = detail::parameters_of(*this);
  TORCH_CHECK_VALUE(detail::distinct(all).size() == all.size(), name_,
                    ": a tensor must be trained or tuned, but one is listed as both.");
}

at::Tensor ClosureOptimizer::step(LossClosure closure) {
  return at::scalar_tensor(descend(detail::objective_of(name_, std::move(closure))), at::kDouble);
}

double ClosureOptimizer::descend(const Objective& objective) {
  TORCH_CHECK_VALUE(param_groups_.size() == blocks_.size(), name_,
                    ": no parameter group can be added after construction.");
  const double loss = iterate(objective, tally_);
  ++tally_.iterations;
  return loss;
}

void ClosureOptimizer::save(torch::serialize::OutputArchive& archive) const {
  header().write(archive);
  save_state(archive);
  tally_.save(archive);
  blocks_.back().save(archive);
}

void ClosureOptimizer::load(torch::serialize::InputArchive& archive) {
  header().check(archive);
  load_state(archive);
  tally_.load(archive);
  blocks_.back().load(archive);
}

ArchiveHeader ClosureOptimizer::header() const {
  auto result = detail::header_of(name_, *this);
  result.shapes += blocks_.back().describe();
  return result;
}

}  // namespace fwdgrad::optim
