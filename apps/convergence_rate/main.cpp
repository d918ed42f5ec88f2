// Prints the exact convergence of a method on the spherical quadratic.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "apps/support/app.h"
#include "apps/support/flags.h"
#include "fwdgrad/theory/spherical.h"

namespace fwdgrad::apps {
namespace {

using theory::Method;

/// In the order of `theory::Method`.
constexpr auto kMethods = std::to_array<std::string_view>(
    {"bp", "fg", "momentum", "bootstrap_cv", "bias_cv", "fg_sg", "sg", "bfg"});

constexpr uint64_t kMaxCount = 1'000'000'000'000'000;

struct Question {
  Method method = Method::kForwardGradient;
  std::string distribution = "gaussian";
  theory::Sampling sampling;
  std::optional<int64_t> intrinsic_dimension;
  std::optional<double> alpha;
  double beta = 0;
  double target = 1e-6;
  std::optional<double> wanted_rate;
  bool json = false;

  [[nodiscard]] std::string_view name() const { return kMethods.at(static_cast<size_t>(method)); }
};

void check_for_method(const CLI::App& app, Question& question) {
  const auto need = [&](const char* flag, bool given, const char* rule) {
    if (!given) {
      throw CLI::ValidationError(flag, fmt::format("{} needs {}", question.name(), rule));
    }
  };
  const Method method = question.method;
  need("--beta", !theory::uses_beta(method) || question.beta > 0, "one above 0 and at most 1");
  if (!theory::is_random(method)) {
    return;
  }
  need("--dim", app.count("--dim") > 0, "the number of parameters");
  need("--intrinsic-dim", method == Method::kForwardGradient || !question.intrinsic_dimension,
       "every dimension to be curved; only fg has a formula for fewer");
  const auto words = names(Distribution{});
  const auto found = std::ranges::find(words, question.distribution);
  need("--distribution", found != words.end(), "a distribution other than none");
  question.sampling.distribution = static_cast<Distribution>(found - words.begin());
}

void warn_for_method(const CLI::App& app, const Question& question) {
  const auto reason = fmt::format("on {}", question.name());
  const bool random = theory::is_random(question.method);
  for (const char* flag : {"--dim", "--intrinsic-dim", "--population", "--distribution", "--rho"}) {
    warn_of_unused(app, {{.flag = flag, .applies = random, .reason = reason}});
  }
  warn_of_unused(
      app, {{.flag = "--beta", .applies = theory::uses_beta(question.method), .reason = reason}});
}

Question parse_question(CLI::App& app, int argc, char** argv) {
  Question question;
  const auto count = whole_number(1, kMaxCount);
  const auto words = names(Distribution{});
  std::vector<std::string> distributions(words.begin(), words.end());
  distributions.emplace_back("none");

  add_choice(app, "--method", question.method, kMethods,
             "fg_sg, sg and bfg take the true gradient as an oracle");
  app.add_option("--distribution", question.distribution, "Of the directions")
      ->transform(CLI::IsMember(distributions, CLI::ignore_case).description(""))
      ->type_name(one_of(words).get_description())
      ->capture_default_str();
  app.add_option("--dim", question.sampling.dimension, "D, the number of parameters")
      ->transform(count);
  app.add_option("--intrinsic-dim", question.intrinsic_dimension,
                 "For fg, how many of them the loss depends on; default: all")
      ->transform(count);
  add_number(app, "--population", question.sampling.population, count, "S, directions per step");
  app.add_option("--alpha", question.alpha, "The learning rate; default: the best one")
      ->check(positive_number(1e12));
  app.add_option("--beta", question.beta, "The weight of the new term in the method's average")
      ->check(number_from_zero(1));
  add_number(app, "--target", question.target, positive_number(1),
             "Count the steps until the loss is this share of its first value");
  app.add_option("--rho", question.wanted_rate, "Also find the least population with this rate")
      ->check(number_from_zero(1));
  app.add_flag("--json", question.json, "Print one JSON object, to full precision");
  app.parse(argc, argv);
  check_for_method(app, question);
  return question;
}

struct Answer {
  double variance = 0;
  double limit = 0;
  std::optional<theory::Optimum> best{};
  double alpha = 0;
  double rate = 0;
  double gap = 0;
  std::optional<int64_t> steps{};
  std::optional<int64_t> population_needed{};
};

Answer answer(const Question& question) {
  const bool random = theory::is_random(question.method);
  Answer result{
      .variance =
          random ? theory::variance_constant(question.sampling, question.intrinsic_dimension) : 0};
  const theory::Spherical model(
      {.method = question.method, .variance = result.variance, .beta = question.beta});
  result.limit = model.stability_limit();
  result.best = model.best();
  if (!question.alpha && !result.best) {
    throw std::runtime_error(
        fmt::format("no learning rate is stable for {} with this beta; lower --beta below {:g}",
                    question.name(), 2 / (1 + result.variance)));
  }
  result.alpha = question.alpha.value_or(result.best.value_or(theory::Optimum{}).learning_rate);
  result.rate = model.rate(result.alpha);
  result.gap = model.gap(result.alpha);
  result.steps = model.steps_to_reach(result.alpha, question.target);
  if (question.wanted_rate && random) {
    result.population_needed =
        theory::population_needed({.rate = *question.wanted_rate,
                                   .method = question.method,
                                   .beta = question.beta,
                                   .distribution = question.sampling.distribution,
                                   .dimension = question.sampling.dimension,
                                   .intrinsic_dimension = question.intrinsic_dimension});
  }
  return result;
}

void print_json(const Question& question, const Answer& answer) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](const auto& value) { return value ? Json(*value) : Json(); };
  Json object{{"method", question.name()},
              {"variance_constant", answer.variance},
              {"alpha", answer.alpha},
              {"rho", answer.rate},
              {"one_minus_rho", answer.gap},
              {"stable", answer.gap > 0},
              {"stability_limit", answer.limit},
              {"best_alpha", answer.best ? Json(answer.best->learning_rate) : Json()},
              {"best_rho", answer.best ? Json(answer.best->rate) : Json()},
              {"target", question.target},
              {"steps", or_null(answer.steps)}};
  if (question.wanted_rate) {
    object["population_needed"] = or_null(answer.population_needed);
  }
  fmt::print("{}\n", object.dump());
}

void print_report(const Question& question, const Answer& answer) {
  const auto line = [](std::string_view name, const std::string& value) {
    fmt::print("  {:<24}{}\n", name, value);
  };
  const bool random = theory::is_random(question.method);
  fmt::print("{} on the spherical quadratic\n", question.name());
  if (random) {
    line("directions", fmt::format("{} {}, in {} dimensions", question.sampling.population,
                                   question.distribution, question.sampling.dimension));
    line("variance constant", fmt::format("{:.6g}", answer.variance));
  }
  if (theory::uses_beta(question.method)) {
    line("beta", fmt::to_string(question.beta));
  }
  line("learning rate", fmt::format("{:.6g}{}", answer.alpha, question.alpha ? "" : ", the best"));
  line("rho", fmt::format("{:.9g} (1 {} {:.4g}): the expected loss {}", answer.rate,
                          answer.gap >= 0 ? '-' : '+', std::abs(answer.gap),
                          answer.gap > 0 ? "converges" : "does not converge"));
  line(fmt::format("steps to {:g} of it", question.target),
       answer.steps ? fmt::to_string(*answer.steps)
                    : std::string(answer.gap > 0 ? "over 1e18" : "never"));
  line("stable learning rates", answer.best ? fmt::format("below {:.6g}", answer.limit) : "none");
  if (question.alpha && answer.best) {
    line("best learning rate",
         fmt::format("{:.6g}, with rho {:.9g}", answer.best->learning_rate, answer.best->rate));
  }
  if (question.wanted_rate && random) {
    line(fmt::format("for rho {}", *question.wanted_rate),
         answer.population_needed ? fmt::format("a population of {}", *answer.population_needed)
                                  : "no population is enough");
  }
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  namespace apps = fwdgrad::apps;
  return apps::run_app(
      "convergence_rate",
      "Prints rho, the exact factor on the expected loss per step, on the spherical quadratic.",
      [&](CLI::App& app) {
        const auto question = apps::parse_question(app, argc, argv);
        const auto answer = apps::answer(question);
        apps::warn_for_method(app, question);
        (question.json ? apps::print_json : apps::print_report)(question, answer);
      });
}
