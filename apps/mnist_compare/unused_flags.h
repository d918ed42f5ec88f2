// Tells which of mnist_compare's flags have no bearing on the sweep that was asked for.
#pragma once

#include "apps/mnist_compare/arguments.h"

namespace fwdgrad::apps {

/// Logs a warning for each. `arguments` are what `app` parsed.
void warn_of_unused_flags(const CLI::App& app, const CompareArguments& arguments, int64_t ranks);

}  // namespace fwdgrad::apps
