#include <algorithm>
#include <fmt/format.h>

#include "command.h"
#include "gputrain/core/error.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/insight/report/report_page.h"
#include "gputrain/insight/status/run_lookup.h"
#include "gputrain/insight/sweep_table.h"
#include "gputrain/insight/wording.h"
#include "gputrain/launch/profile.h"

namespace gputrain::app {

namespace {

// The default name may be that of a file of the user's own.
void write_page(const cli::Arguments& arguments, const Json& pages, const Json& sweeps) {
  const Path file = arguments.text("output");
  const bool is_foreign =
      std::filesystem::exists(file) && core::read_file(file).find("content=\"gputrain report\"") == std::string::npos;
  if (!arguments.has("output") && is_foreign)
    throw InputError(file.string() + " exists, and is not one of these reports", "name a file with --output");
  core::replace_file(file, insight::render_page(pages, sweeps));
  core::log_notice("wrote " + file.string());
}

/// The `name` and the `table` of each sweep whose folder was named.
Json sweep_tables(const cli::Arguments& arguments, slurm::QueueCache& queue) {
  Json sweeps = Json::array();
  for (const std::string& name : arguments.rest()) {
    const auto records = sweep::read_records(name);
    if (records.empty()) continue;
    const bool is_given = arguments.has("metric");
    const insight::SweepTable table(
        records, is_given ? runs::parse_goal(arguments.text("metric"), "--metric") : sweep::read_goal(name), &queue);
    if (const auto missing = table.missing_metric()) {
      if (is_given) throw Error(*missing);
      core::log_warning(missing->what(), missing->remedy());
    }
    Json rows = Json::array();
    for (const auto& row : table.cells()) rows.push_back(row);
    sweeps.push_back({{"name", core::absolute_path(name).filename().string()}, {"table", rows}});
  }
  if (sweeps.empty() && arguments.has("metric"))
    throw InputError("--metric ranks the runs of a sweep", "name the sweep's folder, or leave the option out");
  return sweeps;
}

int report(cli::Arguments& arguments, const Environment& environment) {
  if (arguments.rest().empty())
    throw InputError("no run was named", "write: gputrain report RUN...; `gputrain status` lists your runs");
  launch::apply_profiles(arguments, environment);
  const insight::Prices prices = insight::read_prices(arguments);
  const auto runs = insight::find_runs(arguments.rest(), environment);
  slurm::QueueCache queue(environment, false);
  const auto states = insight::observe_runs(runs, queue);
  const auto names = insight::short_names(runs);
  const Json sweeps = sweep_tables(arguments, queue);
  Json pages;
  Json figures;
  std::vector<std::string> texts;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const insight::History history = insight::read_history(runs[i], states[i]);
    const insight::Summary summary = insight::summarize(runs[i], states[i], history, prices);
    pages.push_back(insight::page_data(names[i], runs[i], history, summary));
    figures.push_back(summary.figures);
    std::vector<std::vector<std::string>> rows;
    rows.reserve(summary.lines.size());
    for (const auto& [label, value] : summary.lines) rows.push_back({"  " + label, insight::printable(value)});
    texts.push_back(insight::printable(names[i]) + "\n" + core::format_table(rows));
  }
  for (const Json& one : sweeps)
    texts.push_back(fmt::format("sweep {}\n{}", insight::printable(one["name"]), core::format_table(one["table"])));
  fmt::print("{}", arguments.flag("json") ? formats::to_text(figures) + "\n" : core::join(texts, "\n"));
  std::fflush(stdout);
  if (!arguments.flag("no-html")) write_page(arguments, pages, sweeps);
  return 0;
}

}  // namespace

Subcommand report_command() {
  std::vector<cli::Option> options = {{"output,o", "FILE", "where the page goes", "report.html"},
                                      {"no-html", "", "only print the summary"},
                                      {"metric", "NAME[:max|:min]", "rank a sweep's runs by this, and not by its own"},
                                      kJsonOption};
  std::ranges::copy(insight::price_options(), std::back_inserter(options));
  std::erase_if(options, [](const cli::Option& option) {
    return option.name.ends_with("load");
  });  // a run does not count its traffic
  return {{.command = "gputrain report",
           .synopsis = "[--output FILE] RUN...",
           .summary = "Summarize or compare runs, and write a page with their charts that works offline.\n"
                      "RUN is a run's directory, that directory's name, its job id, or a folder of runs.",
           .options = options,
           .examples = {"gputrain report runs/resnet",
                        "gputrain report --price-running 0.79 --currency EUR -o sweep.html runs/sweep"},
           .rest = cli::Usage::Rest::words},
          report};
}

}  // namespace gputrain::app
