// fwdgrad: training without backpropagation. This header brings in all of it, and LibTorch.
//
// Names in fwdgrad::detail are internal, and may change in any release.
#pragma once

#include <torch/torch.h>

#include "fwdgrad/diagnostics/check.h"
#include "fwdgrad/diagnostics/diagnose.h"
#include "fwdgrad/diagnostics/spherical_trial.h"
#include "fwdgrad/distributed/communicator.h"
#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/estimator/method_options.h"
#include "fwdgrad/guesses/bootstrapped.h"
#include "fwdgrad/guesses/head_backprop.h"
#include "fwdgrad/guesses/learned.h"
#include "fwdgrad/guesses/learned_synthetic.h"
#include "fwdgrad/guesses/synthetic.h"
#include "fwdgrad/joint/joint.h"
#include "fwdgrad/noise/guided.h"
#include "fwdgrad/noise/pgpe.h"
#include "fwdgrad/noise/scaled.h"
#include "fwdgrad/noise/snes.h"
#include "fwdgrad/noise/standard.h"
#include "fwdgrad/objectives/mlp.h"
#include "fwdgrad/objectives/quadratic.h"
#include "fwdgrad/optim/adam.h"
#include "fwdgrad/optim/bfg.h"
#include "fwdgrad/optim/lean_es.h"
#include "fwdgrad/optim/momentum.h"
#include "fwdgrad/optim/rates.h"
#include "fwdgrad/optim/sgd.h"
#include "fwdgrad/optim/snes.h"
#include "fwdgrad/rules/best_pairs.h"
#include "fwdgrad/rules/nes_utilities.h"
#include "fwdgrad/rules/standardised_losses.h"
#include "fwdgrad/theory/theory.h"
#include "fwdgrad/unrolled/persistent_es.h"
#include "fwdgrad/version.h"
