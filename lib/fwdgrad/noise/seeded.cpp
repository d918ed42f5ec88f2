#include "fwdgrad/noise/seeded.h"

#include "fwdgrad/layers/layer.h"
#include "fwdgrad/noise/noise_tensor.h"

namespace fwdgrad::detail {
namespace {

/// So many values of noise stay in a CPU's cache.
int64_t block_values_of(const NoiseSource& source) {
  return block_values_on(source.device, int64_t{1} << 18);
}
/// A sum holds no more values of factors than this.
constexpr int64_t kFactorValues = int64_t{1} << 22;

at::Tensor coefficients_of(const at::Tensor& coefficients, Members some) {
  return coefficients.defined() ? coefficients.narrow(0, some.first, some.count) : coefficients;
}

class StreamedNoise final : public Perturbation {
 public:
  explicit StreamedNoise(NoiseSource source) : source_(std::move(source)) {}

  [[nodiscard]] at::Tensor formed() const override {
    const Layout::Entry& entry = source_.entry;
    return source_.draw({.count = source_.members}, 0, entry.size())
        .view(entry.stacked(source_.members))
        .to(entry.dtype);
  }

  [[nodiscard]] LazyTensor sum(const at::Tensor& coefficients) const override {
    LazyTensor result{.shape = c10::DimVector(source_.entry.shape)};
    // The rows of independent problems have coefficients of their own, and are formed together.
    if (!coefficients.defined() || coefficients.dim() == 1) {
      result.block_values = block_values_of(source_);
    }
    result.add_rows = [source = source_, columns = result.columns(), coefficients](
                          at::Tensor sum, int64_t first, int64_t count) {
      const int64_t at_once = std::max<int64_t>(block_values_of(source) / (count * columns), 1);
      for (int64_t member = 0; member < source.members; member += at_once) {
        const Members some{.first = member, .count = std::min(at_once, source.members - member)};
        const auto noise =
            source.draw(some, first * columns, count * columns).to(source.entry.dtype);
        sum = add_weighted(sum, noise.unflatten(1, {count, columns}),
                           coefficients_of(coefficients, some));
      }
      return sum;
    };
    return result;
  }

 private:
  NoiseSource source_;
};

class FactorNoise final : public Perturbation {
 public:
  FactorNoise(NoiseSource source, int64_t rank, at::ScalarType dtype, bool lazily)
      : source_(std::move(source)), rank_(rank), dtype_(dtype) {
    held_ = lazily ? at::Tensor() : factors(everyone());
  }

  [[nodiscard]] at::Tensor formed() const override {
    return product_of_factors(factors(everyone()), rows_)
        .view(source_.entry.stacked(source_.members))
        .to(source_.entry.dtype);
  }

  [[nodiscard]] LazyTensor sum(const at::Tensor& coefficients) const override {
    // The factors serve every block of rows, so they are kept from the first block to the last.
    const auto add_rows = [noise = *this, coefficients, kept = at::Tensor()](
                              at::Tensor sum, int64_t first, int64_t count) mutable {
      const int64_t members = noise.source_.members;
      const int64_t at_once =
          noise.held_.defined() ? members : std::max<int64_t>(kFactorValues / noise.values(), 1);
      for (int64_t member = 0; member < members; member += at_once) {
        const Members some{.first = member, .count = std::min(at_once, members - member)};
        kept = kept.defined() && some.count == members ? kept : noise.factors(some);
        sum = noise.add_products(sum, kept.narrow(2, first, count), kept.slice(2, noise.rows_),
                                 coefficients_of(coefficients, some));
      }
      kept = first + count < noise.rows_ ? kept : at::Tensor();
      return sum;
    };
    return {.shape = c10::DimVector(source_.entry.shape),
            .block_values = block_values_of(source_),
            .add_rows = add_rows};
  }

  [[nodiscard]] at::Tensor factors() const override { return factors(everyone()); }

  void add_offsets(const OffsetUse& use, const at::Tensor& outputs) const override {
    held_ = factors();  // The other member of a pair, or another use, will need them again.
    use.add_low_rank(held_.to(c10::promoteTypes(outputs.scalar_type(), at::kFloat)), rows_,
                     outputs);
  }

 private:
  [[nodiscard]] Members everyone() const { return {.count = source_.members}; }
  /// The number of values in one member's factors.
  [[nodiscard]] int64_t values() const { return rank_ * (rows_ + (source_.entry.size() / rows_)); }

  /// A^T beside R^T: `[members, r, rows + columns]`.
  [[nodiscard]] at::Tensor factors(Members some) const {
    return held_.defined()
               ? held_
               : source_.draw(some, 0, values()).view({some.count, rank_, -1}).to(dtype_);
  }

  [[nodiscard]] at::Tensor add_products(const at::Tensor& sum, const at::Tensor& left,
                                        const at::Tensor& right,
                                        const at::Tensor& coefficients) const {
    auto weighted =
        coefficients.defined() ? left.mul(coefficients.to(dtype_).view({-1, 1, 1})) : left;
    weighted = rank_ > 1 ? weighted.div(std::sqrt(static_cast<double>(rank_))) : weighted;
    const auto columns = weighted.flatten(0, 1).t();
    const auto rows = right.flatten(0, 1);
    if (sum.defined()) {
      return sum.addmm_(columns, rows);
    }
    return rows.size(0) == 1 ? columns.mul(rows) : columns.mm(rows);
  }

  NoiseSource source_;
  int64_t rank_;
  at::ScalarType dtype_;
  int64_t rows_ = source_.entry.shape.front();
  mutable at::Tensor held_;
};

}  // namespace

at::Tensor NoiseSource::draw(Members some, int64_t first, int64_t count) const {
  const int64_t group = values_per_group(stream.noise);
  Stream start = stream;
  start.member += some.first;
  start.first_group = first / group;
  return noise_tensor(start, some.count, (first % group) + count, device).slice(1, first % group);
}

std::shared_ptr<const Perturbation> streamed_noise(NoiseSource source) {
  return std::make_shared<StreamedNoise>(std::move(source));
}

std::shared_ptr<const Perturbation> factor_noise(NoiseSource source, int64_t rank,
                                                 at::ScalarType dtype, bool lazily) {
  return std::make_shared<FactorNoise>(std::move(source), rank, dtype, lazily);
}

at::Tensor product_of_factors(const at::Tensor& factors, int64_t rows) {
  return factors.slice(-1, 0, rows)
      .div(std::sqrt(factors.size(-2)))
      .mT()
      .matmul(factors.slice(-1, rows));
}

}  // namespace fwdgrad::detail
