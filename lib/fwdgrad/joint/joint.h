// Joint Descent and its relatives: training weights and tuning hyperparameters in one run.
#pragma once

#include "fwdgrad/joint/accelerated.h"
#include "fwdgrad/joint/gradientless.h"
#include "fwdgrad/joint/hyperparameters.h"
#include "fwdgrad/joint/joint_descent.h"
#include "fwdgrad/joint/look_ahead.h"
