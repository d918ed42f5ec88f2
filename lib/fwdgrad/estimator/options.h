// How an Estimator draws its directions and measures along them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>

#include "fwdgrad/core/credit.h"
#include "fwdgrad/core/perturb.h"
#include "fwdgrad/core/probe.h"
#include "fwdgrad/distributed/sharding.h"
#include "fwdgrad/estimator/guess_use.h"
#include "fwdgrad/noise/guide.h"
#include "fwdgrad/rules/built_in.h"
#include "fwdgrad/theory/distribution.h"

namespace fwdgrad {

class Guess;
class Noise;

/// What computes the slopes. All give estimates of the same law, and all but the last are
/// forward-only.
enum class Backend : uint8_t {
  /// `kFused` where it applies, else `kTorch`.
  kAuto,
  /// The kernels for perceptrons. They need an objective from `Mlp::cross_entropy`, or a closure
  /// that is exactly a perceptron with cross-entropy or squared error. The model must be float32 or
  /// float64, with all of its parameters trainable.
  kFused,
  /// LibTorch's dual tensors and batched operators, on any closure.
  kTorch,
  /// NOT FORWARD-ONLY: takes the gradient by backpropagation, and draws plain Gaussian FG's
  /// estimate from its exact law, at a cost that does not depend on the population.
  kSimulated,
};

/// Set these by name.
struct EstimatorOptions {
  /// S, the number of directions in each estimate: from 1 to 10^8, or to 2^32 if it is simulated.
  int64_t population = 1;
  /// If a probe of ES is given no sigma, the first step measures one.
  Probe probe = DefaultProbe{};
  Distribution distribution = Distribution::kGaussian;
  /// Decides all directions. LibTorch's global generator plays no part.
  uint64_t seed = 0;
  Backend backend = Backend::kAuto;
  /// Lets a step draw only the Gaussian noise that the batch can see. The estimate keeps its law.
  /// `Estimator::directions()` says what becomes of its directions.
  bool reduced_draw = true;
  /// Lets the torch backend evaluate many members in one pass. Turn it off if the loss reads the
  /// parameters other than through LibTorch's operators, such as by `data_ptr()`.
  bool batched = true;
  /// The most members held at once, or 0 to choose by `memory_budget`. It trades memory for speed,
  /// and changes an estimate only by rounding.
  int64_t chunk_size = 0;
  /// A guess of the gradient, which the estimator updates.
  std::shared_ptr<Guess> guess{};
  GuessUse guess_use = ControlVariate{};
  /// How many leading dimensions of every parameter index independent problems. The loss then has
  /// their shape, and each problem has its own directions, guess and failures. The caller must
  /// ensure that a problem's loss depends on its own parameters alone.
  int64_t problem_dims = 0;
  /// The bytes that a chunk's noise, weights and activations may take, or 0 for 256 MiB on a CPU
  /// and on a GPU 4 GiB, or at most half of its free memory. A chunk has at least one member,
  /// whatever that takes. With 0, a CPU may also keep layers' outputs of up to the weights' size.
  int64_t memory_budget = 0;
  /// One of the library's rules, or a `CoefficientRule` of your own.
  Rule rule = MeanOfSlopes{};
  Perturb perturb = Perturb::kWeights;
  /// The rank of each weight matrix's noise, up to 4,096, or 0 for full rank (Sarkar et al. 2025,
  /// arXiv:2511.16652). It saves time and memory in every layer, but no variance.
  int64_t rank = 0;
  /// With a `rank`, on the fused backend: member s sees only the s-th of S equal runs of the batch.
  bool split_batch = false;
  std::optional<Guide> guide{};
  /// A noise of your own, in place of `distribution`, `rank` and `guide`.
  std::shared_ptr<Noise> noise{};
  /// Lets a step go ahead although the loss differs between calls at the same weights. Otherwise
  /// ES refuses a loss whose own scatter swamps the perturbations' effect, and so does any method
  /// on activations.
  bool accept_noisy_loss = false;
  /// With perturbed activations: which slopes weigh the noise at an example or a token.
  Credit credit = ExampleCredit{};
  /// With perturbed activations: w, from 0 to 10,000. In a linear layer's gradient, the inputs X
  /// give way to X (I + w X^T X / m)^-1, where m is the mean of the eigenvalues of X^T X that its
  /// shape lets differ from zero. That damps the few directions in which most inputs point.
  double whitening = 0;
  /// Divides each parameter's estimate by its root mean square. A step of SGD then moves a weight
  /// by about the learning rate, as one of Adam does, but needs no state.
  bool normalise = false;
  /// Shares the population among several processes. Ask and tell do not take it.
  Sharding sharding{};
};

/// Whether the estimate's mean is the gradient; for ES, as sigma goes to zero. For a noise or
/// rule of your own, it goes by their traits. It takes own credit to be biased, although it is not
/// where nothing interacts. Throws if the options are not valid.
bool is_unbiased(const EstimatorOptions& options);

namespace detail {

/// The sigma of a probe that was given none.
struct ChosenSigma {
  double value = kUsualSigma;
  /// Until it is settled, each step chooses again.
  bool is_settled = false;
};

struct LeanRate {
  double rate = 0;
  double weight_decay = 0;
};

/// SGD's options for each trainable parameter.
using LeanRates = std::unordered_map<const c10::TensorImpl*, LeanRate>;

}  // namespace detail

}  // namespace fwdgrad
