// Measures how fast this machine multiplies matrices and draws noise, which sets a step's limit.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>

#include "apps/benchmark/gauges.h"
#include "apps/support/app.h"
#include "apps/support/flags.h"
#include "apps/support/hardware.h"
#include "fwdgrad/kernels/noise.h"
#include "fwdgrad/kernels/product.h"
#include "fwdgrad/runtime/parallel.h"

namespace fwdgrad::apps {
namespace {

/// How much is done in a second at best, if a call does `amount`.
double best_rate(double amount, const std::function<void()>& action) {
  double best = 0;
  for (int round = 0; round < 30; ++round) {
    best = std::max(best, 1e3 * amount / median_milliseconds(action, 3));
  }
  return best;
}

/// BLAS is timed on a large product, and the kernels on work that stays in cache.
void measure_rates() {
  constexpr int64_t kSide = 1024;
  const auto square = at::randn({kSide, kSide});
  auto out = at::empty_like(square);
  const double blas =
      best_rate(2.0 * kSide * kSide * kSide, [&] { at::mm_out(out, square, square); });

  constexpr int64_t kCalls = 2000;
  const int64_t threads = detail::thread_count();
  const auto on_every_thread = [&](double amount, const std::function<void(float*)>& call) {
    const auto memory = at::ones({threads, kSide * 16});
    return best_rate(amount * static_cast<double>(kCalls * threads), [&] {
      detail::parallel_for_each(threads, 1, [&](int64_t thread) {
        auto* own = memory[thread].data_ptr<float>();
        for (int64_t i = 0; i < kCalls; ++i) {
          call(own);
        }
      });
    });
  };
  const double normals =
      on_every_thread(4096, [](float* own) { detail::fill_noise({}, std::span(own, 4096)); });
  double kernels = 0;
#ifdef FWDGRAD_HAS_HIGHWAY
  kernels = on_every_thread(2.0 * 12 * 96 * 64, [](float* own) {
    detail::multiply<float>({.out = {.data = own, .stride = 64},
                             .left = {.data = own + 1024, .stride = 96},
                             .right = {.data = own + 4096, .stride = 64},
                             .rows = 12,
                             .depth = 96,
                             .columns = 64});
  });
#endif
  fmt::print("{{\"blas_flops\": {:.4g}, \"kernel_flops\": {:.4g}, \"normals\": {:.4g}}}\n", blas,
             kernels, normals);
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  namespace apps = fwdgrad::apps;
  return apps::run_app(
      "rate_benchmark", "Prints the CPU's operations and normals a second as JSON.",
      [&](CLI::App& app) {
        apps::Hardware hardware{.device = "cpu", .threads = 2};
        app.add_option("--threads", hardware.threads)->transform(apps::whole_number(1, 1024));
        app.parse(argc, argv);
        hardware.acquire();
        apps::measure_rates();
      });
}
