#include <fmt/format.h>
#include <iostream>
#include <unistd.h>

#include "command.h"
#include "gputrain/core/log.h"
#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/insight/clean/cleaner.h"
#include "gputrain/insight/clean/disk_usage.h"
#include "gputrain/insight/status/run_lookup.h"
#include "gputrain/insight/wording.h"
#include "gputrain/runs/registry.h"

namespace gputrain::app {

namespace {

struct RunToClean {
  runs::RunDirectory run;
  bool wants_whole = false;
  std::string name;
  std::string state;
  std::uintmax_t bytes = 0;
  std::uintmax_t freed = 0;
  insight::Cleaning cleaning;
  bool is_deleted = false;
};

// Other commands take the newest run of that name.
void require_one_meaning(const std::string& name, const std::vector<runs::RunDirectory>& listed) {
  std::set<Path> meanings;
  for (const runs::RunDirectory& run : listed) {
    if (run.path().string().ends_with("/" + name) || run.status().job_id == name)
      meanings.insert(std::filesystem::canonical(run.path()));
  }
  if (meanings.size() < 2) return;
  throw InputError(
      fmt::format("'{:.80}' may be {} or {}", name, meanings.begin()->string(), meanings.rbegin()->string()),
      "give the run's path; nothing was deleted");
}

std::vector<RunToClean> choose_runs(const cli::Arguments& arguments, const std::vector<runs::RunDirectory>& listed,
                                    const Environment& environment) {
  std::vector<RunToClean> chosen;
  std::map<Path, std::size_t> places;
  const auto add = [&](const runs::RunDirectory& run, bool is_named) {
    const auto [place, is_new] = places.try_emplace(std::filesystem::canonical(run.path()), chosen.size());
    if (is_new) chosen.push_back({runs::RunDirectory(place->first)});
    chosen[place->second].wants_whole |= is_named && !arguments.flag("checkpoints-only");
  };
  for (const std::string& name : arguments.rest()) {
    if (name.empty()) throw InputError("a run's name is empty", "name a run, or none; nothing was deleted");
    const bool is_path = std::filesystem::exists(name);
    if (!is_path) require_one_meaning(name, listed);
    const auto found = insight::find_runs({name}, environment);
    const bool is_named = is_path ? std::filesystem::exists(Path(name) / "run.json") : found.size() == 1;
    if (is_named && std::filesystem::weakly_canonical(found[0].path()).parent_path().filename() == "fits" &&
        found[0].description().contains("fit_number"))
      throw InputError(name + " is one fit of a run", "name the run; nothing was deleted");
    for (const runs::RunDirectory& run : found) add(run, is_named);
  }
  for (const runs::RunDirectory& run : arguments.rest().empty() ? listed : std::vector<runs::RunDirectory>{})
    add(run, false);
  return chosen;
}

std::vector<runs::RunDirectory> directories_of(const std::vector<RunToClean>& chosen) {
  std::vector<runs::RunDirectory> directories;
  std::ranges::transform(chosen, std::back_inserter(directories), &RunToClean::run);
  return directories;
}

// The user's list lacks the runs that another machine or user has started beside these.
insight::Cleaner cleaner_for(const std::vector<RunToClean>& chosen, const Environment& environment) {
  auto known = runs::remembered_runs(environment);
  std::set<Path> parents;
  for (const RunToClean& each : chosen) parents.insert(each.run.path().parent_path());
  for (const Path& parent : parents) {
    std::error_code closed;
    for (const auto& entry : std::filesystem::directory_iterator(parent, closed)) {
      if (std::filesystem::exists(entry.path() / "run.json", closed)) known.emplace_back(entry.path());
    }
  }
  return {known, environment};
}

std::vector<insight::RunState> states_now(const std::vector<RunToClean>& chosen, const Environment& environment) {
  slurm::QueueCache queue(environment, false);
  return insight::observe_runs(directories_of(chosen), queue);
}

void plan_cleaning(std::vector<RunToClean>& chosen, const Environment& environment) {
  const insight::Cleaner cleaner = cleaner_for(chosen, environment);
  const auto states = states_now(chosen, environment);
  const auto names = insight::short_names(directories_of(chosen));
  insight::DiskUsage used;
  insight::DiskUsage doomed;
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    RunToClean& each = chosen[i];
    each.name = names[i];
    each.state = name_of(states[i].state);
    each.bytes = used.add(each.run.path());
    try {
      each.cleaning = cleaner.plan(each.run, states[i], each.wants_whole);
    } catch (...) {
      each.cleaning = {.note = std::string("kept: ") + core::current_error().what()};
    }
    const std::uintmax_t before = doomed.freed();
    for (const Path& path : each.cleaning.doomed) doomed.add(path);
    each.freed = doomed.freed() - before;
  }
}

std::string total_of(const std::vector<RunToClean>& chosen, std::uintmax_t RunToClean::* bytes) {
  double sum = 0;
  for (const RunToClean& each : chosen) sum += static_cast<double>(each.*bytes);
  return core::format_bytes(sum);
}

std::string table_of_costs(const std::vector<RunToClean>& chosen) {
  std::vector<std::vector<std::string>> rows = {{"RUN", "STATE", "SIZE", "FREES", "WHAT"}};
  for (const RunToClean& each : chosen) {
    rows.push_back({insight::printable(each.cleaning.is_whole ? each.run.path().string() : each.name), each.state,
                    core::format_bytes(static_cast<double>(each.bytes)),
                    each.cleaning.doomed.empty() ? "-" : core::format_bytes(static_cast<double>(each.freed)),
                    insight::printable(each.cleaning.note)});
  }
  if (chosen.size() > 1)
    rows.push_back({"in all", "", total_of(chosen, &RunToClean::bytes), total_of(chosen, &RunToClean::freed)});
  return core::format_table(rows);
}

Json json_of_costs(const std::vector<RunToClean>& chosen) {
  Json rows = Json::array();
  for (const RunToClean& each : chosen) {
    rows.push_back({{"run_dir", each.run.path().string()},
                    {"state", each.state},
                    {"bytes", each.bytes},
                    {"frees_bytes", each.freed},
                    {"whole", each.cleaning.is_whole},
                    {"paths", Command(each.cleaning.doomed.begin(), each.cleaning.doomed.end())},
                    {"note", each.cleaning.note},
                    {"deleted", each.is_deleted}});
  }
  return rows;
}

bool user_agrees(const std::vector<RunToClean>& chosen) {
  const auto whole = std::ranges::count_if(chosen, [](const RunToClean& each) { return each.cleaning.is_whole; });
  fmt::print(stderr, "Delete {} and free {}? [y/N] ",
             whole > 0 ? "this, with " + core::counted(whole, "whole run") + "," : "these checkpoints",
             total_of(chosen, &RunToClean::freed));
  std::string answer;
  std::getline(std::cin, answer);
  answer = core::lower_case(core::trim(answer));
  return answer == "y" || answer == "yes";
}

// The question may have waited for hours, so all is looked at again. Returns whether all that was agreed is deleted.
bool delete_agreed(std::vector<RunToClean>& chosen, const Environment& environment) {
  const insight::Cleaner cleaner = cleaner_for(chosen, environment);
  const auto states = states_now(chosen, environment);
  bool is_complete = true;
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    RunToClean& each = chosen[i];
    if (each.cleaning.doomed.empty()) continue;
    try {
      const insight::Cleaning done = cleaner.clean(each.run, states[i], each.cleaning);
      each.is_deleted = done.doomed.size() == each.cleaning.doomed.size();
      if (!each.is_deleted) each.cleaning.note = done.note;
    } catch (...) {
      each.cleaning.note = core::current_error().what();
    }
    if (each.is_deleted) continue;
    core::log_warning(insight::printable(
        fmt::format("{} was not cleaned as planned ({})", each.run.path().string(), each.cleaning.note)));
    each.freed = 0;
    is_complete = false;
  }
  core::log_notice("freed " + total_of(chosen, &RunToClean::freed));
  return is_complete;
}

int clean(cli::Arguments& arguments, const Environment& environment) {
  const bool as_json = arguments.flag("json");
  auto chosen = choose_runs(arguments, runs::remembered_runs(environment), environment);
  plan_cleaning(chosen, environment);
  if (!as_json) fmt::print("{}", chosen.empty() ? "no runs yet\n" : table_of_costs(chosen));
  std::fflush(stdout);
  const bool has_work =
      std::ranges::any_of(chosen, [](const RunToClean& each) { return !each.cleaning.doomed.empty(); });
  const bool keeps_named =
      std::ranges::any_of(chosen, [](const RunToClean& each) { return each.wants_whole && !each.cleaning.is_whole; });
  int code = keeps_named && !arguments.flag("dry-run") ? kExitFailed : kExitFinished;
  if (has_work && !arguments.flag("dry-run")) {
    const bool can_ask = !as_json && ::isatty(STDIN_FILENO) != 0 && ::isatty(STDERR_FILENO) != 0;
    if (arguments.flag("yes") || (can_ask && user_agrees(chosen))) {
      if (!delete_agreed(chosen, environment)) code = kExitFailed;
    } else {
      core::log_notice(can_ask ? "nothing was deleted" : "nothing was deleted; add --yes to delete without a question");
    }
  }
  if (as_json) fmt::print("{}\n", formats::to_text(json_of_costs(chosen)));
  return code;
}

}  // namespace

Subcommand clean_command() {
  return {
      {.command = "gputrain clean",
       .synopsis = "[--dry-run | --yes] [--checkpoints-only] [RUN...]",
       .summary = "Show how much disk each run takes, and free some.\nIt deletes the old checkpoints of finished runs, "
                  "and a whole run only if you name that run. It asks first.\nIt never deletes a live run, or the only "
                  "copy of a result.",
       .options = {{"dry-run", "", "only show the table"},
                   {"yes,y", "", "delete without a question"},
                   {"checkpoints-only", "", "delete only old checkpoints, also of the runs that you name"},
                   kJsonOption},
       .examples = {"gputrain clean", "gputrain clean runs/sweep --dry-run", "gputrain clean runs/failed-try --yes"},
       .rest = cli::Usage::Rest::words},
      clean};
}

}  // namespace gputrain::app
