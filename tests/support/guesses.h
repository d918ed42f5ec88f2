// Guesses for tests.
#pragma once

#include <map>
#include <string>

#include "support/testing.h"

namespace fwdgrad::testing {

inline const std::vector<std::string> kGuesses = {"bootstrapped",      "diagonal", "bias",
                                                  "diagonal and bias", "dense",    "synthetic"};

inline std::shared_ptr<Guess> guess_named(const std::string& name, double beta) {
  const std::map<std::string, LearnedForm> forms{
      {"diagonal", LearnedForm::kDiagonal},
      {"bias", LearnedForm::kBias},
      {"diagonal and bias", LearnedForm::kDiagonalAndBias},
      {"dense", LearnedForm::kDense}};
  if (name == "bootstrapped") {
    return std::make_shared<BootstrappedGuess>(beta);
  }
  if (name == "synthetic") {
    return std::make_shared<SyntheticGuess>(
        SyntheticGuessOptions{.source = true_gradient_oracle, .beta = beta});
  }
  return std::make_shared<LearnedGuess>(LearnedGuessOptions{.form = forms.at(name), .beta = beta});
}

inline std::shared_ptr<Guess> fixed_guess(const at::Tensor& value) {
  return std::make_shared<SyntheticGuess>(
      SyntheticGuessOptions{.source = [value](const GuessContext&) { return value; }});
}

}  // namespace fwdgrad::testing
