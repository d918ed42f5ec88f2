// How an estimator shares its population among several processes. docs/distributed.md says more.
#pragma once

#include <cstdint>
#include <memory>

namespace fwdgrad {

class Communicator;

/// What the ranks send each other, once each has measured its own members.
enum class Exchange : uint8_t {
  /// The slopes, and each rank's sum of its directions: up to D numbers.
  kSums,
  /// Only the S slopes. Each rank then draws the whole population's noise again to sum it.
  kSlopes,
};

/// Every rank makes the same calls, with the same options, weights, batch and thread count. All
/// then get the same bits, which differ from one process's only by rounding.
struct Sharding {
  /// Null for one process.
  std::shared_ptr<Communicator> communicator{};
  Exchange exchange = Exchange::kSums;
};

}  // namespace fwdgrad
