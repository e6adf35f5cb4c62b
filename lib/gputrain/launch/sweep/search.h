#pragma once

#include <cstdint>
#include <optional>

#include "gputrain/launch/sweep/settings.h"

namespace gputrain::sweep {

struct RandomSearch {
  std::int64_t draws = 0;
  std::int64_t seed = 0;
};

/// Each line of `list`, if it has any, with each combination of `axes`: all of them, or different ones at random.
/// A value that is drawn depends only on the seed, the number of the draw and its own axis. So a larger search starts
/// with the runs of a smaller one, on any machine and in any release.
std::vector<Settings> expand(const std::vector<Settings>& list, const std::vector<Axis>& axes,
                             const std::optional<RandomSearch>& random);

}  // namespace gputrain::sweep
