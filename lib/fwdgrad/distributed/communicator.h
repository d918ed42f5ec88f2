// The processes that share a population, and the few ways in which they talk.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fwdgrad {

/// Thrown on the ranks that were waiting for one that has failed or left. It names that rank, and
/// gives its message.
class RankFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// One process's end of a group. `mpi_world` gives one; for another transport, derive from it.
///
/// All ranks make the same calls in the same order, each from one thread at a time. A call first
/// learns what the others are doing, and throws rather than wait for a rank that will not come.
class Communicator {
 public:
  virtual ~Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// This process's number, from 0 to `size() - 1`.
  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return size_; }

  /// Returns every rank's bytes, in order. Their lengths may differ.
  std::vector<std::string> gather(std::string_view bytes);

  /// The same without copies, for large parts of one size. `all` has room for every rank's.
  void gather(std::span<const char> own, std::span<char> all);

  /// Returns rank 0's `bytes`.
  std::string broadcast(std::string bytes);

  /// Replaces each value by its sum over the ranks, with the same bits on all.
  void sum(std::span<float> values);
  void sum(std::span<double> values);

  /// Takes the place of the call that the others make next, which throws `RankFailure` with
  /// `message`. The group can be used again afterwards.
  void fail(std::string_view message);

 protected:
  Communicator(int64_t rank, int64_t size);

  /// Call this from the destructor. It waits for the others' next call, and makes that and all
  /// later ones throw.
  void leave();

  // The transport. Every rank passes spans of the same size.
  /// Fills `all` with each rank's `own`, in order.
  virtual void all_gather(std::span<const char> own, std::span<char> all) = 0;
  virtual void copy_from_first(std::span<char> bytes) = 0;
  virtual void all_reduce(std::span<float> values) = 0;
  virtual void all_reduce(std::span<double> values) = 0;

 private:
  enum class Call : uint8_t;

  /// Tells the others of a call, and returns the size of each rank's. Throws if they differ in
  /// kind, unless this one only fails or leaves.
  std::vector<size_t> announce(Call call, size_t size, std::string_view message = {});
  std::vector<std::string> gather_sized(std::string_view own, const std::vector<size_t>& sizes);
  /// As `announce`, for a call whose sizes must agree too.
  void announce_same_size(Call call, size_t size);

  int64_t rank_;
  int64_t size_;
  /// Empty until a rank leaves, and then the error of every call.
  std::string departure_;
};

}  // namespace fwdgrad
