// Opens a batched pass, and says why one failed.
#pragma once

#include <cstdint>
#include <string>

namespace fwdgrad::detail {

/// vmap over the members, around jvp. ES needs the jvp layer too: recurrent layers have no
/// batching rule, and that layer breaks them into operators that have one.
class Transforms {
 public:
  /// With no `members`, it opens nothing, and its level is 0.
  explicit Transforms(int64_t members);
  ~Transforms();

  Transforms(const Transforms&) = delete;
  Transforms& operator=(const Transforms&) = delete;

  [[nodiscard]] int64_t level() const { return vmap_level_; }

 private:
  int64_t vmap_level_ = 0;
  bool allowed_;
  bool warned_;
};

/// Call it while handling an exception from a batched pass. It returns the message of one that
/// LibTorch threw, which a loop over the members may avoid, and throws any other again.
std::string batching_failure();

}  // namespace fwdgrad::detail
