#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("Each quadratic has its value and its gradient", "[quadratic]") {
  const auto dtype = GENERATE(at::kFloat, at::kDouble);
  const auto x = torch::tensor({1.0, 2.0, 3.0}, dtype);
  const auto require = [&](const Quadratic& quadratic, double value,
                           at::ArrayRef<double> gradient) {
    REQUIRE(quadratic->forward().scalar_type() == dtype);
    REQUIRE(quadratic->forward().item<double>() == value);
    REQUIRE(quadratic->gradient().equal(torch::tensor(gradient, dtype)));
    REQUIRE(backprop([&] { return quadratic->forward(); }, {quadratic->x})
                .equal(quadratic->gradient()));
  };
  require(Quadratic::spherical(x), 7, {1, 2, 3});
  require(Quadratic::spherical(x, 2), 2.5, {1, 2, 0});
  require(Quadratic::diagonal(x, torch::tensor({4.0, 0.5, 2.0})), 12, {4, 1, 6});
  require(Quadratic::dense(x, torch::tensor({{2, 2, 0}, {0, 1, 0}, {0, 0, 0}}),
                           torch::tensor({0, 0, -1})),
          2, {4, 3, -1});
}

TEST_CASE("A quadratic has a loss for each point, and its own copy of them", "[quadratic]") {
  const auto start = torch::tensor({{1.0, 1.0}, {2.0, 0.0}});
  auto quadratic = Quadratic::spherical(start);
  const Quadratic clone = std::dynamic_pointer_cast<QuadraticImpl>(quadratic->clone());
  quadratic->x.detach().zero_();
  REQUIRE(start[0][0].item<double>() == 1);
  REQUIRE(clone->forward().equal(torch::tensor({1.0, 2.0})));

  quadratic->to(at::kDouble);
  quadratic->reset();
  REQUIRE(quadratic->forward().equal(torch::tensor({1.0, 2.0}, at::kDouble)));
}

TEST_CASE("A quadratic refuses shapes that do not fit", "[quadratic]") {
  const auto x = torch::ones({3});
  REQUIRE_THROWS_WITH(Quadratic::spherical(x, 4), ContainsSubstring("dimension, 3, but is 4"));
  REQUIRE_THROWS_WITH(Quadratic::spherical(x.to(at::kLong)), ContainsSubstring("floats"));
  REQUIRE_THROWS_WITH(Quadratic::diagonal(x, torch::ones({2})), ContainsSubstring("eigenvalues"));
  REQUIRE_THROWS_WITH(Quadratic::dense(x, x), ContainsSubstring("[3, 3]"));
}

}  // namespace fwdgrad::testing
