#include "gputrain/launch/profile.h"

#include <algorithm>

#include "gputrain/cli/profiles.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/request.h"
#include "gputrain/launch/submit/job_request.h"
#include "gputrain/slurm/sbatch_options.h"

namespace gputrain::launch {

namespace {

// The options of sbatch that decide the same as one of ours.
std::vector<std::string> same_in_sbatch(const std::string& name) {
  static const std::vector<std::vector<std::string>> groups = {
      {"mem", "mem-per-gpu", "mem-per-cpu"}, {"cpus-per-task", "cpus-per-gpu"},
      {"gpus", "gpus-per-node", "gres"},     {"ranks", "ntasks"},
      {"ranks-per-node", "ntasks-per-node"}, {"max-array-width", "array"}};
  const auto group =
      std::ranges::find_if(groups, [&](const auto& names) { return std::ranges::count(names, name) > 0; });
  return group == groups.end() ? std::vector{name} : *group;
}

// How the user has asked Slurm for what the locked `name` decides, without using that name.
std::optional<std::string> find_bypass(const std::string& name, const cli::Arguments& arguments,
                                       const cli::Arguments& fixed) {
  if (!arguments.accepts("sbatch") || (arguments.accepts("submit") && !arguments.flag("submit"))) return std::nullopt;
  std::vector<std::string> locked = same_in_sbatch(name);
  for (const std::string& word : name == "sbatch" ? fixed.all(name) : Command{}) {
    if (word.starts_with("--")) locked.push_back(word.substr(2, word.find('=') - 2));
  }
  for (const std::string& other : locked) {
    // Our own --array keeps to the width.
    if (other != "array" && arguments.has(other) && arguments.text(other) != fixed.text(other))
      return arguments.label(other);
    for (const std::string& word : core::concatenated(arguments.all("sbatch"), arguments.unknown())) {
      if (slurm::is_sbatch_option(word, other) && std::ranges::count(fixed.all("sbatch"), word) == 0) return word;
    }
  }
  return std::nullopt;
}

}  // namespace

void apply_profiles(cli::Arguments& arguments, const Environment& environment) {
  // A submitted script already holds what the profiles said, and they may have been edited since.
  // A trial is handed what applies to it, which leaves out the mirror and the commands for the end.
  if (environment.has("GPUTRAIN_SCRIPT") || environment.has("GPUTRAIN_TRIAL")) return;
  const cli::Arguments run(run_usage(), {});
  const cli::Arguments submit(submit_usage(), {});
  const auto check_name = [&](const cli::ConfigEntry& entry) {
    if (!run.accepts(entry.key) && !submit.accepts(entry.key) && !entry.key.starts_with("price-") &&
        entry.key != "currency")
      submit.refuse_unknown(fmt::format("--{} in {}", entry.key, entry.where));
  };
  cli::fill_from_profiles(
      arguments,
      {check_name, {"scratch", "container", "environment", "bind", "template"}, find_bypass, {"max-gpus-per-user"}},
      environment);
}

}  // namespace gputrain::launch
