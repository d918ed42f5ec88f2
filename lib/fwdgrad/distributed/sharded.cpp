#include "fwdgrad/distributed/sharded.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::detail {
namespace {

/// A tensor on the host, to which each rank gives some rows.
class PooledRows {
 public:
  /// `own` is this rank's rows, and `rows` the number of all.
  PooledRows(const at::Tensor& own, int64_t rows) : own_(own.cpu().contiguous()) {
    auto shape = own.sizes().vec();
    shape[0] = rows;
    all_ = own_.new_empty(shape);
  }

  [[nodiscard]] std::string_view own_bytes() const {
    return {static_cast<const char*>(own_.const_data_ptr()), own_.nbytes()};
  }

  [[nodiscard]] size_t bytes_in(int64_t rows) const { return own_.nbytes() / own_.size(0) * rows; }

  /// Copies rows from the front of `bytes`, to number `first` on.
  void fill(int64_t first, int64_t rows, std::string_view bytes) const {
    std::memcpy(static_cast<char*>(all_.data_ptr()) + bytes_in(first), bytes.data(),
                bytes_in(rows));
  }

  [[nodiscard]] const at::Tensor& all() const { return all_; }

 private:
  at::Tensor own_;
  at::Tensor all_;
};

/// `centres` is f(x) as each rank found it. They need not have the same bits, because ranks with
/// chunks of different sizes may round differently.
void require_same_loss(const at::Tensor& centres) {
  const double tolerance = centres.element_size() < 4 ? 5e-2 : 1e-3;
  TORCH_CHECK(centres.allclose(centres[0], tolerance, tolerance, /*equal_nan=*/true),
              "fwdgrad::Estimator: the ranks find different losses at the same weights. They share "
              "the population and not the data, so give all the same batch and the same model.");
}

class Sharded final : public Measurer {
 public:
  Sharded(std::unique_ptr<Measurer> whole, const Ranks& ranks)
      : Measurer(whole->request()),
        whole_(std::move(whole)),
        ranks_(ranks),
        communicator_(*ranks.communicator),
        population_(request().directions->population()) {}

  Measurement measure(Members members, bool with_sums) override {
    const bool send_sums = with_sums && ranks_.exchange == Exchange::kSums;
    population_ = members.count;
    const Measurement own = whole_->measure(own_members(), send_sums);
    Measurement all = join(own);
    if (with_sums) {
      all.sums = send_sums ? total(own.sums) : whole_->combine(members, all.slopes);
    }
    return all;
  }

  [[nodiscard]] std::vector<at::Tensor> combine(Members members,
                                                const at::Tensor& coefficients) const override {
    if (ranks_.exchange == Exchange::kSlopes) {
      return whole_->combine(members, coefficients);
    }
    const Members own = own_members();
    return total(whole_->combine(own, coefficients.narrow(0, own.first, own.count)));
  }

 private:
  [[nodiscard]] int64_t first_member(int64_t rank) const {
    return rank * population_ / communicator_.size();
  }

  /// A rank that has no members borrows one and discards it. That tells it the shapes of the losses
  /// and sums, and moves its global random numbers on as far as the other ranks'.
  [[nodiscard]] bool borrows() const {
    return first_member(communicator_.rank()) == first_member(communicator_.rank() + 1);
  }

  [[nodiscard]] Members own_members() const {
    const int64_t first = first_member(communicator_.rank());
    return {.first = first,
            .count = borrows() ? 1 : first_member(communicator_.rank() + 1) - first};
  }

  /// Returns the whole population's slopes and losses, given this rank's.
  [[nodiscard]] Measurement join(const Measurement& own) const;
  /// Adds up all ranks' sums.
  [[nodiscard]] std::vector<at::Tensor> total(at::TensorList sums) const;

  std::unique_ptr<Measurer> whole_;
  const Ranks& ranks_;
  Communicator& communicator_;
  /// The number of members, from the first on, that the ranks share.
  int64_t population_;
};

Measurement Sharded::join(const Measurement& own) const {
  // The slopes and the perturbed losses have a row for each member, and f(x) one for each rank.
  std::vector<PooledRows> pools{{own.slopes, population_}};
  const bool has_losses = own.losses.defined() && own.losses.numel() > 0;
  if (has_losses) {
    pools.emplace_back(own.losses.transpose(0, 1), population_);
  }
  const size_t by_member = pools.size();
  if (request().stencil.sees_centre() && own.loss.defined()) {
    pools.emplace_back(own.loss.unsqueeze(0), communicator_.size());
  }
  std::string bytes;
  for (size_t i = borrows() ? by_member : 0; i < pools.size(); ++i) {
    bytes += pools[i].own_bytes();
  }

  const auto messages = ranks_.gather_agreeing(bytes);
  for (int64_t rank = 0; rank < communicator_.size(); ++rank) {
    const int64_t first = first_member(rank);
    const int64_t count = first_member(rank + 1) - first;
    std::string_view rest = messages[rank];
    for (size_t i = 0; i < pools.size(); ++i) {
      const int64_t rows = i < by_member ? count : 1;
      const size_t size = pools[i].bytes_in(rows);
      TORCH_CHECK(i + 1 < pools.size() ? size <= rest.size() : size == rest.size(),
                  "fwdgrad::Estimator: the losses of ranks ", rank, " and ", communicator_.rank(),
                  " differ in shape or dtype. Give all the same batch and the same model.");
      pools[i].fill(i < by_member ? first : rank, rows, rest);
      rest.remove_prefix(size);
    }
  }

  const auto device = own.slopes.device();
  Measurement all{.slopes = pools.front().all().to(device),
                  .loop_reason = own.loop_reason,
                  .reduction = own.reduction,
                  .dense_reasons = own.dense_reasons};
  if (has_losses) {
    all.losses = pools[1].all().transpose(0, 1).contiguous().to(device);
  }
  if (pools.size() > by_member) {
    require_same_loss(pools.back().all());
    all.loss = pools.back().all()[0].to(device);
  } else if (has_losses) {
    all.loss = all.losses.flatten(0, 1).mean(0);
  }
  return all;
}

std::vector<at::Tensor> Sharded::total(at::TensorList sums) const {
  const Layout layout = Layout::of(sums);
  const auto flat = layout.join(sums).cpu();
  if (borrows()) {
    flat.zero_();
  }
  if (flat.scalar_type() == at::kDouble) {
    communicator_.sum(std::span(flat.data_ptr<double>(), flat.numel()));
  } else {
    communicator_.sum(std::span(flat.data_ptr<float>(), flat.numel()));
  }
  return layout.cast(layout.split(flat.to(layout.device)));
}

}  // namespace

std::unique_ptr<Measurer> sharded(std::unique_ptr<Measurer> whole, const Ranks& ranks) {
  if (ranks.communicator == nullptr) {
    return whole;
  }
  return std::make_unique<Sharded>(std::move(whole), ranks);
}

}  // namespace fwdgrad::detail
