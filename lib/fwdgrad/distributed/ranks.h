// The processes that share one step. A rank is one of them, numbered as in MPI.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "fwdgrad/distributed/sharding.h"

namespace fwdgrad::detail {

/// Something that all ranks must have in common.
struct Fact {
  uint64_t hash = 0;
  /// Follows "rank 1 differs from rank 0 in".
  const char* complaint = "";
};

/// All ranks must make the same calls, inside `on_all_ranks`. By default there is one process, and
/// nothing is exchanged.
struct Ranks {
  /// Null for one process.
  Communicator* communicator = nullptr;
  Exchange exchange = Exchange::kSums;
  /// Is called each time that the ranks are compared.
  std::function<std::vector<Fact>()> facts{};

  /// Throws on all ranks if any two differ in their facts, or in `further`.
  void agree(Fact further = {}) const;

  /// Does the same, and returns every rank's `bytes`. There must be several ranks.
  [[nodiscard]] std::vector<std::string> gather_agreeing(const std::string& bytes,
                                                         Fact further = {}) const;

  /// Whether there are ranks that exchange sums, and `like` is on a CPU.
  [[nodiscard]] bool shares_rows(const at::Tensor& like) const;

  /// Returns `work(0, rows)`, a matrix of `columns` with the dtype and device of `like`. If
  /// `shares_rows`, each rank computes only `count` rows from `first` on.
  [[nodiscard]] at::Tensor by_rows(
      int64_t rows, int64_t columns, const at::Tensor& like,
      const std::function<at::Tensor(int64_t first, int64_t count)>& work) const;
};

/// Runs `work`. If it throws on one rank, it does on all, which would otherwise wait for that one.
void on_all_ranks(const Sharding& sharding, const std::function<void()>& work);

}  // namespace fwdgrad::detail
