#pragma once

#include <functional>

#include "gputrain/cli/options.h"
#include "gputrain/core/environment.h"

namespace gputrain::cli {

/// What a program's options mean for its profiles.
struct ProfileRules {
  /// Throws unless the entry is of use to some command.
  std::function<void(const ConfigEntry&)> check_name;
  /// The settings in which ~ and $NAME are expanded.
  std::vector<std::string> paths;
  /// The option by which `given` changes what the locked `name` decides, without using that name.
  std::function<std::optional<std::string>(const std::string& name, const Arguments& given, const Arguments& fixed)>
      find_bypass;
  /// The settings that a site locks by giving them.
  std::vector<std::string> limits;
};

/// Fills in what the command line left out from the project's, the user's and the site's profile, in that order, and
/// refuses a change to what the site has locked.
void fill_from_profiles(Arguments& arguments, const ProfileRules& rules, const Environment& environment);

}  // namespace gputrain::cli
