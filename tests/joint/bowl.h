// What the tests of the joint methods share.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <sstream>
#include <stdexcept>

#include "fwdgrad/joint/joint.h"
#include "support/testing.h"

namespace fwdgrad::testing {

/// A quadratic in three trained and two tuned variables, with curvatures from 1 to 4.
struct Bowl {
  at::Tensor x = torch::tensor({1.0, -2.0, 0.5}, at::kDouble).requires_grad_();
  at::Tensor y = torch::tensor({0.7, -0.3}, at::kDouble);
  at::Tensor curvatures = torch::tensor({1.0, 2.0, 4.0, 1.0, 3.0}, at::kDouble);

  [[nodiscard]] at::Tensor z() const { return flat_copy({x, y}); }
  [[nodiscard]] at::Tensor loss() const { return curvatures.dot(torch::cat({x, y}).square()) / 2; }
  [[nodiscard]] Objective objective() const {
    return [this] { return loss(); };
  }
};

/// Fails the test if a backward pass reaches `parameter`. An estimate also calls a parameter's
/// hooks, but from outside any node of a graph.
inline void forbid_backward_pass(const at::Tensor& parameter) {
  parameter.register_hook([](const at::Tensor&) { REQUIRE(!torch::autograd::get_current_node()); });
}

/// Saves `from`, and loads that into `to`.
template <typename From, typename To>
void transfer(const From& from, To& to) {
  std::stringstream bytes;
  torch::save(from, bytes);
  torch::load(to, bytes);
}

inline void descend_for(int iterations, optim::ClosureOptimizer& optimizer,
                        const Objective& objective) {
  for (int i = 0; i < iterations; ++i) {
    optimizer.descend(objective);
  }
}

/// Takes `first` on for a while, resumes `second` from a file, and takes both on together.
inline void require_exact_resumption(const Bowl& original, optim::ClosureOptimizer& first,
                                     const Bowl& resumed, optim::ClosureOptimizer& second) {
  descend_for(11, first, original.objective());
  transfer(first, second);
  resumed.x.detach().copy_(original.x.detach());
  resumed.y.copy_(original.y);
  const auto halfway = original.z();
  descend_for(10, first, original.objective());
  descend_for(10, second, resumed.objective());
  REQUIRE_FALSE(original.z().equal(halfway));
  REQUIRE(resumed.z().equal(original.z()));
  REQUIRE(second.iterations() == 21);
  REQUIRE(second.evaluations() == first.evaluations());
}

inline at::Tensor generator_state() { return at::detail::getDefaultCPUGenerator().get_state(); }

}  // namespace fwdgrad::testing
