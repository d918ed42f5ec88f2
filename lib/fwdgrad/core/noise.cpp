#include "fwdgrad/core/noise.h"

#include "fwdgrad/runtime/key.h"

namespace fwdgrad {

DrawContext DrawContext::fork(uint64_t label) const {
  return {.layout = layout,
          .population = population,
          .key = detail::Key{key}.fold(detail::Purpose::kFork).fold(label).value};
}

std::string Noise::name() const { return c10::demangle(typeid(*this).name()); }

}  // namespace fwdgrad
