#pragma once

#include <optional>
#include <string_view>

#include "gputrain/core/text.h"

namespace gputrain::cli {

/// Reads true/false, yes/no, on/off and 1/0. Empty for any other text.
inline std::optional<bool> switch_value(std::string_view text) {
  const std::string word = core::lower_case(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

}  // namespace gputrain::cli
