#include "fwdgrad/joint/joint_descent.h"

namespace fwdgrad::optim {
namespace {

constexpr std::string_view kJointDescentName = "fwdgrad::optim::JointDescent";

}  // namespace

JointDescent::JointDescent(torch::optim::Optimizer& trainer, const Tunables& tuned,
                           const JointDescentOptions& options, GradientFeed feed)
    : ClosureOptimizer(kJointDescentName,
                       {detail::Block(detail::parameters_of(trainer)), detail::Block(tuned)},
                       options.seed),
      train_probability_(options.train_probability),
      radii_(detail::Radii::between(kJointDescentName, options.max_radius, options.min_radius)),
      training_(kJointDescentName, trainer, std::move(feed)),
      search_(block(1), block(0), options.cache_loss) {
  detail::check_train_probability(kJointDescentName, train_probability_);
}

double JointDescent::iterate(const Objective& objective, detail::Tally& tally) {
  if (tally.toss(train_probability_)) {
    search_.forget_loss();
    return training_.take(objective, tally.evaluations);
  }
  return search_.try_radii(objective, radii_, tally);
}

void JointDescent::save_state(torch::serialize::OutputArchive& archive) const {
  training_.save(archive);
  search_.save(archive);
}

void JointDescent::load_state(torch::serialize::InputArchive& archive) {
  training_.load(archive);
  search_.load(archive);
}

}  // namespace fwdgrad::optim
