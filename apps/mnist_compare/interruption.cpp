#include "apps/mnist_compare/interruption.h"

#include <array>
#include <atomic>
#include <csignal>
#include <exception>

namespace fwdgrad::apps {
namespace {

constexpr std::array kStopSignals = {SIGINT, SIGTERM};

std::atomic<int> noted_signal = 0;

void note_signal(int number) {
  noted_signal = number;
  std::signal(number, SIG_DFL);
}

}  // namespace

Interruption::Interruption() {
  for (const int number : kStopSignals) {
    std::signal(number, note_signal);
  }
}

Interruption::~Interruption() {
  for (const int number : kStopSignals) {
    std::signal(number, SIG_DFL);
  }
  // An error on its way out ends the program too, and has more to say.
  if (noted() != 0 && std::uncaught_exceptions() == 0) {
    std::raise(noted_signal);
  }
}

int Interruption::noted() { return noted_signal; }

}  // namespace fwdgrad::apps
