#include <fmt/format.h>

#include "command.h"
#include "gputrain/core/error.h"
#include "gputrain/insight/status/run_lookup.h"
#include "gputrain/insight/status/run_overview.h"

namespace gputrain::app {

Subcommand show_command() {
  return {{.command = "gputrain show",
           .synopsis = "[--json] RUN",
           .summary = "Show one run: its command, code, settings, attempts, last error, best metric and files.\n"
                      "RUN is its directory, that directory's name, or its job id.",
           .options = {kJsonOption},
           .examples = {"gputrain show runs/resnet", "gputrain show 4711"},
           .rest = cli::Usage::Rest::words},
          [](cli::Arguments& arguments, const Environment& environment) {
            const auto named = insight::find_runs(arguments.rest(), environment);
            if (named.size() != 1)
              throw InputError("name one run",
                               "write: gputrain show RUN; `gputrain status` lists your runs, or those in a folder");
            const Json overview = insight::run_overview(runs::RunDirectory::existing(named[0].path()), environment);
            fmt::print("{}",
                       arguments.flag("json") ? formats::to_text(overview) + "\n" : insight::overview_text(overview));
            return 0;
          }};
}

}  // namespace gputrain::app
