// What all of fwdgrad's optimisers add to their torch::optim base.
#pragma once

#include <torch/optim/optimizer.h>

#include <string_view>
#include <vector>

#include "fwdgrad/core/layout.h"
#include "fwdgrad/core/objective.h"
#include "fwdgrad/runtime/archive.h"

namespace fwdgrad::detail {

/// Returns the parameters of all the optimiser's groups.
std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

ArchiveHeader header_of(std::string_view name, const torch::optim::Optimizer& optimizer);

/// Returns what an optimiser's `step` was given, as an objective. Throws if it was given nothing.
Objective objective_of(std::string_view name, torch::optim::Optimizer::LossClosure closure);

/// Throws if any of `parameters` is already in one of the optimiser's groups.
void check_no_overlap(std::string_view name, const torch::optim::Optimizer& optimizer,
                      at::TensorList parameters);

/// Throws unless `rate` is finite and not negative.
void check_learning_rate(std::string_view name, double rate);

/// Throws unless a group's `options` are of the same class as `defaults`, with a valid rate.
void check_group_options(std::string_view name, const torch::optim::OptimizerOptions& options,
                         const torch::optim::OptimizerOptions& defaults);

}  // namespace fwdgrad::detail

namespace fwdgrad::optim {

/// The base of fwdgrad's gradient optimisers. It is the LibTorch optimiser `Base`, but checks its
/// options, keeps each group's options as they were given, and checks a file before loading it.
template <typename Base>
class Checked : public Base {
 public:
  /// Hides LibTorch's, which is not virtual. A weight that a group lists twice is stepped once, and
  /// one that is already in another group is refused.
  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    if (group.has_options()) {
      detail::check_group_options(name_, group.options(), this->defaults());
    }
    auto once_each = group;
    once_each.params() = detail::distinct(group.params());
    detail::check_no_overlap(name_, *this, once_each.params());
    Base::add_param_group(once_each);
    if (group.has_options()) {
      // LibTorch has merged the options with the defaults. For its own optimisers that drops any
      // value equal to the class default, and for all others it drops every value.
      this->param_groups_.back().set_options(group.options().clone());
    }
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    detail::header_of(name_, *this).write(archive);
    Base::save(archive);
  }

  /// Refuses, and changes nothing, if the file is for another optimiser, other shapes or a newer
  /// format.
  void load(torch::serialize::InputArchive& archive) override {
    detail::header_of(name_, *this).check(archive);
    this->state_.clear();
    Base::load(archive);
  }

 protected:
  /// `name` stands in errors and files, and must outlive the optimiser. A group with options of its
  /// own uses them whole, and the others use `defaults`.
  template <typename Defaults>
  Checked(std::string_view name, const std::vector<torch::optim::OptimizerParamGroup>& groups,
          Defaults defaults)
      : Base(std::vector<torch::optim::OptimizerParamGroup>{}, std::move(defaults)), name_(name) {
    detail::check_learning_rate(name_, this->defaults().get_lr());
    for (const auto& group : groups) {
      add_param_group(group);
    }
  }

  [[nodiscard]] std::string_view name() const { return name_; }

 private:
  std::string_view name_;
};

}  // namespace fwdgrad::optim
