#pragma once

#include <string>

#include "gputrain/core/environment.h"
#include "gputrain/runs/run_directory.h"

namespace gputrain::insight {

/// What `gputrain show --json` prints. What the run has not recorded is null or empty.
Json run_overview(const runs::RunDirectory& run, const Environment& environment);

/// The same on one screen, with long lists cut short.
std::string overview_text(const Json& overview);

}  // namespace gputrain::insight
