#include "fwdgrad/distributed/communicator.h"

#include <c10/util/Exception.h>

#include <algorithm>

namespace fwdgrad {

enum class Communicator::Call : uint8_t {
  kGather,
  kGatherEqual,
  kBroadcast,
  kSumFloats,
  kSumDoubles,
  kFail,
  kLeave,
};

Communicator::Communicator(int64_t rank, int64_t size) : rank_(rank), size_(size) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size,
                    "fwdgrad::Communicator: the rank must be from 0 to size - 1, but is ", rank,
                    " of ", size, ".");
}

std::vector<std::string> Communicator::gather(std::string_view bytes) {
  return gather_sized(bytes, announce(Call::kGather, bytes.size()));
}

void Communicator::gather(std::span<const char> own, std::span<char> all) {
  TORCH_CHECK_VALUE(all.size() == own.size() * size_, "fwdgrad::Communicator::gather: ", size_,
                    " parts of ", own.size(), " bytes do not fill ", all.size(), ".");
  announce_same_size(Call::kGatherEqual, own.size());
  all_gather(own, all);
}

std::string Communicator::broadcast(std::string bytes) {
  bytes.resize(announce(Call::kBroadcast, bytes.size()).front());
  copy_from_first(bytes);
  return bytes;
}

void Communicator::sum(std::span<float> values) {
  announce_same_size(Call::kSumFloats, values.size());
  all_reduce(values);
}

void Communicator::sum(std::span<double> values) {
  announce_same_size(Call::kSumDoubles, values.size());
  all_reduce(values);
}

void Communicator::fail(std::string_view message) {
  if (departure_.empty()) {
    announce(Call::kFail, message.size(), message);
  }
}

void Communicator::leave() {
  if (departure_.empty()) {
    announce(Call::kLeave, 0);
  }
}

std::vector<size_t> Communicator::announce(Call call, size_t size, std::string_view message) {
  if (!departure_.empty()) {
    throw RankFailure(departure_);
  }
  // The call is in the low byte, and its size in the rest.
  const uint64_t own = (size << 8) | static_cast<uint64_t>(call);
  std::vector<uint64_t> words(size_);
  all_gather({reinterpret_cast<const char*>(&own), sizeof(own)},
             {reinterpret_cast<char*>(words.data()), words.size() * sizeof(own)});
  std::vector<Call> calls;
  std::vector<size_t> sizes;
  for (const uint64_t word : words) {
    calls.push_back(static_cast<Call>(word & 0xFF));
    sizes.push_back(word >> 8);
  }
  const auto first_to = [&](Call wanted) {
    return std::ranges::find(calls, wanted) - calls.begin();
  };

  if (const auto left = first_to(Call::kLeave); left < size_) {
    departure_ = c10::str("fwdgrad::Communicator: rank ", left,
                          " has ended, but the others still need it. See what it printed.");
  }
  std::string failure = departure_;
  if (const auto failed = first_to(Call::kFail); failed < size_) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      sizes[i] = calls[i] == Call::kFail ? sizes[i] : 0;
    }
    failure = c10::str("rank ", failed, ": ", gather_sized(message, sizes)[failed]);
  }
  if (call == Call::kFail || call == Call::kLeave) {
    return sizes;
  }
  if (!failure.empty()) {
    throw RankFailure(failure);
  }
  TORCH_CHECK(std::ranges::count(calls, call) == size_,
              "fwdgrad::Communicator: the ranks are out of step. All must make the same calls in "
              "the same order, with the same options.");
  return sizes;
}

std::vector<std::string> Communicator::gather_sized(std::string_view own,
                                                    const std::vector<size_t>& sizes) {
  const size_t longest = std::ranges::max(sizes);
  std::string padded(own);
  padded.resize(longest);
  std::string all(longest * sizes.size(), '\0');
  if (longest > 0) {
    all_gather(padded, all);
  }
  std::vector<std::string> parts;
  for (const size_t size : sizes) {
    parts.push_back(all.substr(parts.size() * longest, size));
  }
  return parts;
}

void Communicator::announce_same_size(Call call, size_t size) {
  const auto [fewest, most] = std::ranges::minmax(announce(call, size));
  TORCH_CHECK(fewest == most, "fwdgrad::Communicator: all ranks must give as many values, but ",
              "one gives ", fewest, " and another ", most, ".");
}

}  // namespace fwdgrad
