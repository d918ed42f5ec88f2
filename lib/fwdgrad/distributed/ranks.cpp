#include "fwdgrad/distributed/ranks.h"

#include <algorithm>

#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::detail {

void Ranks::agree(Fact further) const {
  if (communicator != nullptr) {
    std::ignore = gather_agreeing({}, further);
  }
}

std::vector<std::string> Ranks::gather_agreeing(const std::string& bytes, Fact further) const {
  auto compared = facts();
  compared.push_back(further);
  std::string message;
  for (const Fact& fact : compared) {
    message.append(reinterpret_cast<const char*>(&fact.hash), sizeof(fact.hash));
  }
  const size_t header = message.size();
  auto messages = communicator->gather(message + bytes);
  const std::string first = messages.front().substr(0, header);
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const size_t same = std::ranges::mismatch(first, messages[rank]).in1 - first.begin();
    TORCH_CHECK(same == header, "fwdgrad::Estimator: rank ", rank, " differs from rank 0 in ",
                compared[same / sizeof(Fact::hash)].complaint, ".");
    messages[rank].erase(0, header);
  }
  return messages;
}

bool Ranks::shares_rows(const at::Tensor& like) const {
  // A GPU computes the rows sooner than the host could pass them on.
  return communicator != nullptr && exchange == Exchange::kSums && like.is_cpu();
}

at::Tensor Ranks::by_rows(int64_t rows, int64_t columns, const at::Tensor& like,
                          const std::function<at::Tensor(int64_t, int64_t)>& work) const {
  if (!shares_rows(like)) {
    return work(0, rows);
  }
  const int64_t each = (rows + communicator->size() - 1) / communicator->size();
  const int64_t first = std::min(each * communicator->rank(), rows);
  const int64_t count = std::min(each, rows - first);
  const auto own = like.new_empty({each, columns});
  own.slice(0, count).zero_();
  if (count > 0) {
    own.narrow(0, 0, count).copy_(work(first, count));
  }
  const auto all = like.new_empty({each * communicator->size(), columns});
  communicator->gather({static_cast<const char*>(own.const_data_ptr()), own.nbytes()},
                       {static_cast<char*>(all.data_ptr()), all.nbytes()});
  return all.narrow(0, 0, rows);
}

void on_all_ranks(const Sharding& sharding, const std::function<void()>& work) {
  Communicator* ranks = sharding.communicator.get();
  if (ranks == nullptr || ranks->size() == 1) {
    work();
    return;
  }
  try {
    work();
  } catch (const RankFailure&) {
    throw;
  } catch (const c10::Error& error) {
    ranks->fail(error.msg());
    throw;
  } catch (const std::exception& error) {
    ranks->fail(error.what());
    throw;
  }
  // A rank may have failed after the work's last exchange. The others learn of that here.
  ranks->gather({});
}

}  // namespace fwdgrad::detail
