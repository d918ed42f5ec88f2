// Turns a figure into a gnuplot script.
#pragma once

#include <span>
#include <string>

#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// Returns a script that holds its own data, and draws `name`.png and `name`.svg in the folder that
/// it is run in. Labels are drawn as they are: gnuplot interprets nothing in them.
std::string gnuplot_script(std::span<const Figure> sections, const std::string& name);

}  // namespace fwdgrad::apps
