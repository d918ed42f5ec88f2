#include "fwdgrad/core/guess.h"

namespace fwdgrad {

void Guess::save(torch::serialize::OutputArchive& /*archive*/) const {
  TORCH_CHECK_NOT_IMPLEMENTED(false, c10::demangle(typeid(*this).name()),
                              " cannot be saved: it must override fwdgrad::Guess::save.");
}

void Guess::load(torch::serialize::InputArchive& /*archive*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, c10::demangle(typeid(*this).name()),
                              " cannot be loaded: it must override fwdgrad::Guess::load.");
}

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const Guess& guess) {
  guess.save(archive);
  return archive;
}

torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive, Guess& guess) {
  guess.load(archive);
  return archive;
}

}  // namespace fwdgrad
