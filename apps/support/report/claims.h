// Statements, each set against what a run measured. They are a paper's published claims, or
// reference values that this project measured earlier.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fwdgrad::apps {

struct Claim {
  /// Such as "3.2", for the second claim under Figure 3. Its parts share the number.
  std::string number;
  std::string statement;
  std::string expected;
  std::string measured;
  bool holds = false;
};

/// Collects claims. A measurement that is not a number fails its claim.
class Claims {
 public:
  /// Gives the following claims this number.
  void number(std::string number) { number_ = std::move(number); }

  void near(std::string statement, double expected, double tolerance, double measured);
  void at_most(std::string statement, double limit, double measured);
  void at_least(std::string statement, double limit, double measured);
  void between(std::string statement, double low, double high, double measured);
  /// For a claim that is true or false.
  void that(std::string statement, bool holds);
  void add(std::string statement, std::string expected, std::string measured, bool holds);

  [[nodiscard]] const std::vector<Claim>& all() const { return claims_; }

 private:
  std::string number_;
  std::vector<Claim> claims_;
};

/// Where the expected values come from.
enum class Basis : uint8_t { kPublished, kReference };

/// A table with a row for each claim, and a line that counts them.
std::string format_claims(std::span<const Claim> claims, Basis basis = Basis::kPublished);

/// Throws, naming those that fail, unless all hold.
void require_all_hold(std::span<const Claim> claims);

}  // namespace fwdgrad::apps
