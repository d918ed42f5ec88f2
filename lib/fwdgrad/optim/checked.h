// What all of fwdgrad's optimisers add to their torch::optim base.
#pragma once

#include <torch/optim/optimizer.h>

#include <string_view>
#include <vector>

#include "fwdgrad/core/archive.h"
#include "fwdgrad/core/layout.h"

namespace fwdgrad::detail {

ArchiveHeader header_of(std::string_view name, const torch::optim::Optimizer& optimizer);

/// Throws unless `rate` is finite and not negative.
void check_learning_rate(std::string_view name, double rate);

/// Throws unless a group's `options` are of the same class as `defaults`, with a valid rate.
void check_group_options(std::string_view name, const torch::optim::OptimizerOptions& options,
                         const torch::optim::OptimizerOptions& defaults);

/// An optimiser `Base` with the checks above. `kName` is the one in its errors and files.
template <const std::string_view& kName, typename Base, typename Options>
class CheckedOptimizer : public Base {
 public:
  /// A group with options of its own uses them whole. The others use `defaults`.
  CheckedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const Options& defaults)
      : Base(std::vector<torch::optim::OptimizerParamGroup>{}, defaults) {
    check_learning_rate(kName, defaults.get_lr());
    for (const auto& group : groups) {
      add_param_group(group);
    }
  }

  CheckedOptimizer(std::vector<at::Tensor> parameters, const Options& defaults)
      : CheckedOptimizer({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}

  /// Hides LibTorch's, which is not virtual. A weight listed twice is stepped once.
  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    if (group.has_options()) {
      check_group_options(kName, group.options(), this->defaults());
    }
    auto once_each = group;
    once_each.params() = distinct(group.params());
    Base::add_param_group(once_each);
    if (group.has_options()) {
      // LibTorch has merged the options with the defaults. For its own optimisers that drops any
      // value equal to the class default, and for all others it drops every value.
      this->param_groups_.back().set_options(group.options().clone());
    }
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    header_of(kName, *this).write(archive);
    Base::save(archive);
  }

  /// Refuses, and changes nothing, if the file is for another optimiser, other shapes or a newer
  /// format.
  void load(torch::serialize::InputArchive& archive) override {
    header_of(kName, *this).check(archive);
    this->state_.clear();
    Base::load(archive);
  }
};

}  // namespace fwdgrad::detail
