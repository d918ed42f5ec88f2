// All of the convergence theory. It needs no LibTorch: link fwdgrad::theory to have it alone.
#pragma once

#include "fwdgrad/theory/diagonal.h"
#include "fwdgrad/theory/pl_bound.h"
#include "fwdgrad/theory/spherical.h"
#include "fwdgrad/theory/variance.h"
