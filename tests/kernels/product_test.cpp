#ifdef FWDGRAD_HAS_HIGHWAY
#include "fwdgrad/kernels/product.h"

#include "fwdgrad/kernels/dots.h"
#include "fwdgrad/runtime/simd_algebra.h"
#include "support/simd_targets.h"
#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// Small whole numbers, whose sums of products are exact in any order.
at::Tensor whole_numbers(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  return torch::randint(-4, 5, shape, dtype);
}

}  // namespace

TEST_CASE("The kernels' product is exact for any shape and strides", "[kernels]") {
  torch::manual_seed(0);
  const auto dtype = GENERATE(at::kFloat, at::kDouble);
  const int64_t depth = GENERATE(1, 160, 333);
  on_each_simd_target([&] {
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 20, 101}) {
      for (const int64_t columns : {1, 16, 24, 48, 100, 128}) {
        CAPTURE(dtype, rows, depth, columns);
        const auto left = whole_numbers({rows, depth}, dtype);
        const auto right = whole_numbers({depth, columns}, dtype);
        REQUIRE(detail::simd_mm(left, right).equal(left.mm(right)));
        REQUIRE(detail::simd_mm(left.t().contiguous().t(), right.t().contiguous().t())
                    .equal(left.mm(right)));
      }
    }
  });
}

TEST_CASE("A product adds its bias and applies its gates once, however deep", "[kernels]") {
  torch::manual_seed(0);
  const int64_t depth = GENERATE(5, 37, 100, 333);
  const bool triangular = GENERATE(false, true);
  CAPTURE(depth, triangular);
  on_each_simd_target([&] {
    const int64_t columns = detail::padded_columns(depth);
    const auto left = whole_numbers({13, depth});
    const auto right = whole_numbers({depth, columns}).tril(triangular ? 0 : columns);
    const auto bias = whole_numbers({13, 1});
    const auto mask = whole_numbers({13, columns});
    const auto factors = whole_numbers({13, columns});
    const auto out = torch::empty({13, columns});
    detail::multiply<float>({.out = detail::rows_of<float>(out),
                             .left = detail::rows_of<float>(left),
                             .right = detail::rows_of<float>(right),
                             .rows = 13,
                             .depth = depth,
                             .columns = columns,
                             .triangular = triangular,
                             .bias = bias.data_ptr<float>(),
                             .mask = mask.data_ptr<float>(),
                             .factors = factors.data_ptr<float>()});
    REQUIRE(out.equal((left.mm(right) + bias) * mask.gt(0) * factors));
  });
}

TEST_CASE("Dot products are exact for any shape, and write nothing past it", "[kernels]") {
  torch::manual_seed(0);
  const int64_t depth = GENERATE(1, 16, 37, 5000);
  on_each_simd_target([&] {
    for (const int64_t rows : {1, 4, 7, 26}) {
      for (const int64_t columns : {1, 3, 5, 17}) {
        CAPTURE(rows, depth, columns);
        const auto left = whole_numbers({rows, depth + 1}).narrow(1, 0, depth);
        const auto right = whole_numbers({columns, depth + 2}).narrow(1, 1, depth);
        const auto bias = whole_numbers({rows, 1});
        const auto out = torch::zeros({rows + 1, columns + 1});
        detail::multiply(detail::DotProducts<float>{.out = detail::rows_of<float>(out),
                                                    .left = detail::rows_of<float>(left),
                                                    .right = detail::rows_of<float>(right),
                                                    .rows = rows,
                                                    .depth = depth,
                                                    .columns = columns,
                                                    .bias = bias.data_ptr<float>()});
        REQUIRE(out.equal(torch::constant_pad_nd(left.mm(right.t()) + bias, {0, 1, 0, 1})));
      }
    }
  });
}

}  // namespace fwdgrad::testing
#endif
