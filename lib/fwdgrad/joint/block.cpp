#include "fwdgrad/joint/block.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/empty.h>
#include <c10/util/hash.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "fwdgrad/core/layout.h"

namespace fwdgrad::detail {
namespace {

/// Calls `visit` with a zero of the tensor's element type.
template <typename Visit>
auto with_element_type(const at::Tensor& tensor, const Visit& visit) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "fwdgrad",
                                         [&] { return visit(scalar_t{}); });
}

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous();
}

at::Tensor in_plain_memory(const at::Tensor& tensor) {
  return is_plain_memory(tensor) ? tensor : tensor.detach().to_dense().cpu().contiguous();
}

void copy_elements(const at::Tensor& tensor, double* out) {
  const auto plain = in_plain_memory(tensor);
  with_element_type(plain, [&]<typename Element>(Element) {
    std::copy_n(static_cast<const Element*>(plain.const_data_ptr()), plain.numel(), out);
  });
}

}  // namespace

Block::Block(const Tunables& variables)
    : tensors_(distinct(variables.tensors_)), named_(variables.named_) {
  for (const auto& tensor : tensors_) {
    TORCH_CHECK_VALUE(tensor.is_floating_point(),
                      "fwdgrad::optim: variables must be real floating-point tensors, but one is ",
                      tensor.scalar_type(), ".");
    size_ += tensor.numel();
  }
}

Block Block::unfrozen() const {
  auto moving = tensors_;
  std::erase_if(moving, std::not_fn(&at::Tensor::requires_grad));
  return moving.empty() ? *this : Block(moving);
}

double Block::epsilon() const {
  double coarsest = 0;
  for (const auto& tensor : tensors_) {
    with_element_type(tensor, [&]<typename Element>(Element) {
      coarsest = std::max<double>(coarsest, std::numeric_limits<Element>::epsilon());
    });
  }
  return coarsest;
}

void Block::read(std::span<double> point) const {
  for (const auto& tensor : tensors_) {
    copy_elements(tensor, point.data());
    point = point.subspan(tensor.numel());
  }
}

void Block::read_gradient(std::span<double> gradient) const {
  std::ranges::fill(gradient, 0);
  for (const auto& tensor : tensors_) {
    if (tensor.grad().defined()) {
      copy_elements(tensor.grad(), gradient.data());
    }
    gradient = gradient.subspan(tensor.numel());
  }
}

void Block::write(std::span<const double> point) const {
  for (const auto& tensor : tensors_) {
    const auto plain = is_plain_memory(tensor) ? tensor : at::empty(tensor.sizes(), tensor.dtype());
    with_element_type(plain, [&]<typename Element>(Element) {
      std::copy_n(point.data(), plain.numel(), static_cast<Element*>(plain.mutable_data_ptr()));
    });
    if (plain.is_same(tensor)) {
      // As an operator would, so that autograd refuses a graph that saved the old values.
      tensor.unsafeGetTensorImpl()->bump_version();
    } else {
      tensor.detach().copy_(plain, /*non_blocking=*/true);
    }
    point = point.subspan(tensor.numel());
  }
  if (named_) {
    named_->publish();
  }
}

void Block::clamp(std::span<double> point) const {
  for (size_t i = 0; named_ && i < size_; ++i) {
    const auto& each = named_->all()[i];
    point[i] = std::clamp(point[i], coordinate_of(each, each.low), coordinate_of(each, each.high));
  }
}

bool Block::can_hold(std::span<const double> point) const {
  return std::ranges::all_of(tensors_, [&](const at::Tensor& tensor) {
    const double largest = with_element_type(tensor, []<typename Element>(Element) -> double {
      return std::numeric_limits<Element>::max();
    });
    const auto part = point.first(tensor.numel());
    point = point.subspan(part.size());
    return std::ranges::all_of(part, [=](double value) { return std::abs(value) <= largest; });
  });
}

uint64_t Block::fingerprint() const {
  size_t hash = 0;
  for (const auto& tensor : tensors_) {
    const auto plain = in_plain_memory(tensor);
    const std::string_view bytes(static_cast<const char*>(plain.const_data_ptr()), plain.nbytes());
    hash = c10::hash_combine(hash, std::hash<std::string_view>{}(bytes));
  }
  return hash;
}

std::string Block::describe() const {
  std::string text;
  for (size_t i = 0; named_ && i < size_; ++i) {
    const auto& each = named_->all()[i];
    text += c10::str(each.scale == Scale::kLog ? " log \"" : " \"", each.name, '"');
  }
  return text;
}

void Block::save(torch::serialize::OutputArchive& archive) const {
  if (named_) {
    std::vector<double> point(size_);
    read(point);
    archive.write("hyperparameters", c10::IValue(point));
  }
}

void Block::load(torch::serialize::InputArchive& archive) const {
  if (named_) {
    c10::IValue saved;
    archive.read("hyperparameters", saved);
    auto point = saved.toDoubleVector();
    point.resize(size_);
    clamp(point);
    write(point);
  }
}

}  // namespace fwdgrad::detail
