#pragma once

#include <string>

#include "gputrain/insight/report/summary.h"

namespace gputrain::insight {

/// All that the page shows of one run.
Json page_data(const std::string& name, const runs::RunDirectory& run, const History& history, const Summary& summary);

/// A page that needs no other file and no network, from a list of `page_data`. Each of `sweeps` has a `name`,
/// and a `table` whose first row is its heading.
std::string render_page(const Json& runs, const Json& sweeps);

}  // namespace gputrain::insight
