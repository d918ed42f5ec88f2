// Stands in for nlohmann_json where that is not installed. LibTorch's functorch headers include it
// for two inline functions that fwdgrad never calls, so declarations are enough.
#pragma once

#include <string>

namespace nlohmann {

struct json {
  json();
  template <typename Value>
  explicit json(const Value& value);

  static json parse(const std::string& text);
  std::string dump() const;
  template <typename Value>
  Value get() const;
};

}  // namespace nlohmann
