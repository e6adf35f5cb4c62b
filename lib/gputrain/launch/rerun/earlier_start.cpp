#include "gputrain/launch/rerun/earlier_start.h"

#include <algorithm>
#include <fmt/format.h>
#include <regex>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/program.h"
#include "gputrain/launch/shell_commands.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/launch/worker_settings.h"
#include "gputrain/runs/attempts.h"
#include "gputrain/runs/provenance.h"

namespace gputrain::launch {

namespace {

bool has_launch_option(const Command& options, const std::string& name) {
  return std::ranges::any_of(options, [&](const std::string& word) { return word.starts_with("--" + name + "="); });
}

std::optional<std::string> array_element(const runs::RunDirectory& run) {
  const std::string name = run.path().filename();
  const std::string index = name.starts_with("task-") ? name.substr(5) : "";
  return !index.empty() && run.status().job_id.ends_with("_" + index) ? std::optional(index) : std::nullopt;
}

// The directives that `submit` writes by itself are left out.
void read_directive(const std::string& line, EarlierStart& start) {
  const auto words = shell_commands(core::replace_all(line.substr(1), "$", "\\$"), {}).at(0);
  for (auto word = words.begin() + 1; word != words.end(); ++word) {
    const bool is_ours = word->starts_with("--output=") || word->starts_with("--array=") || *word == "--requeue" ||
                         *word == "--open-mode=append" || *word == "--signal=B:USR1@120";
    if (!is_ours) start.options.push_back(*word);
  }
}

// Returns whether `submit` writes such a line.
bool read_setup_line(const std::string& line, EarlierStart& start) {
  const auto commands = shell_commands(line, {});
  if (commands.empty()) return true;
  const Command& words = commands[0];
  if (line.starts_with("module load ") && line.ends_with("|| exit 2")) {
    for (auto name = words.begin() + 2; name != words.end(); ++name) start.options.push_back("--module=" + *name);
  } else if (line.starts_with("conda activate ") && line.ends_with("|| exit 2")) {
    start.options.push_back("--environment=" + words.at(2));
  } else if (line.starts_with("source ") && line.ends_with("|| exit 2") && words.at(1).ends_with("/bin/activate")) {
    start.options.push_back("--environment=" + Path(words[1]).parent_path().parent_path().string());
  } else if (line.starts_with(fmt::format("export {}=", kSnapshotVariable))) {
    start.snapshot = words.at(1).substr(words[1].find('=') + 1);
  } else {
    return std::ranges::any_of(std::array{"cd ", "type module ", "conda=$(", "  { eval ", "export GPUTRAIN_",
                                          "export PATH=", "case $SLURM_ARRAY"},
                               [&](const char* ours) { return line.starts_with(ours); });
  }
  return true;
}

// In the script of a sweep that was submitted again, a run that had finished is missing, and had another snapshot.
void read_run_line(const std::string& text, const runs::RunDirectory& run, EarlierStart& start) {
  Command own;
  bool is_listed = false;
  for (const Command& words : shell_commands(text, {})) {
    if (words.size() < 6 || words[0] != "exec" || words[3] != "--run-dir" || is_listed) continue;
    own = words;
    is_listed = Path(words[4]).filename() == run.path().filename();
  }
  if (own.empty())
    throw InputError("the job.sbatch of " + run.path().string() + " does not call `gputrain run`",
                     "submit it with sbatch");
  const bool is_single = std::filesystem::exists(run.path() / "job.sbatch");
  start.run_dir = is_single ? Path(own[4]) : Path(own[4]).parent_path() / run.path().filename();
  // The directives have the ranks and CPUs.
  std::copy_if(own.begin() + 5, std::ranges::find(own, "--"), std::back_inserter(start.options),
               [](const auto& word) { return !word.starts_with("--ranks") && !word.starts_with("--cpus-per-task="); });
  if (is_single || is_listed || start.element) return;
  start.has_resources = false;
  start.snapshot.clear();
  for (const std::string& word : start.program) {
    for (Path folder = word; folder.has_relative_path(); folder = folder.parent_path()) {
      if (folder.parent_path() == Path(own[4]).parent_path() && folder.filename().string().starts_with("snapshot-"))
        start.snapshot = folder;
    }
  }
}

void read_job_script(const Path& script, const runs::RunDirectory& run, EarlierStart& start) {
  start.command = "submit";
  std::string runs_text;
  for (const std::string& line : core::split(core::read_file(script), '\n')) {
    if (line.starts_with("source ") && line.find("/runs-") != std::string::npos) {
      runs_text = core::read_file(script.parent_path() / Path(shell_commands(line, {}).at(0).at(1)).filename());
    } else if (!runs_text.empty() || line.find(" run --run-dir ") != std::string::npos) {
      runs_text += line + "\n";
    } else if (line.starts_with("#SBATCH ")) {
      read_directive(line, start);
    } else if (!read_setup_line(line, start)) {
      start.has_unknown_template = true;
    }
  }
  read_run_line(runs_text, run, start);
}

void read_attempted(const runs::RunDirectory& run, EarlierStart& start) {
  const runs::Status status = run.status();
  const auto attempts = runs::read_attempts(run);
  start.command = "run";
  start.run_dir = run.path();
  start.is_partial = !attempts.empty() || !status.trainer;
  if (status.has_mirror()) start.options.push_back("--mirror=" + status.mirror.destination);
  start.has_resources = !attempts.empty() || (status.world_size > 0 && !status.backend.empty());
  if (!start.has_resources) return;
  const runs::Attempt last = attempts.empty() ? runs::Attempt{.ranks = status.world_size,
                                                              .gpus = status.backend == "nccl" ? status.world_size : 0}
                                              : attempts.back();
  if (last.nodes > 1 && status.job_id.empty()) start.options.push_back(fmt::format("--nnodes={}", last.nodes));
  if (!status.job_id.empty()) return;
  start.options.push_back(fmt::format("--gpus={}", last.gpus));
  if (last.ranks != std::max(last.gpus, 1)) start.options.push_back(fmt::format("--ranks={}", last.ranks));
  if (last.cpus >= last.ranks) start.options.push_back(fmt::format("--cpus-per-task={:.0f}", last.cpus / last.ranks));
}

std::vector<std::string> secret_names_in(const Command& program) {
  static const std::regex kPlaceholder(R"(\$\{(\w{1,100})\})");
  std::vector<std::string> names;
  for (const std::string& word : program) {
    for (std::sregex_iterator match(word.begin(), word.end(), kPlaceholder); match != std::sregex_iterator(); ++match) {
      if (runs::is_secret_name(match->str(1))) names.push_back(match->str(1));
    }
  }
  return names;
}

}  // namespace

EarlierStart read_earlier_start(const runs::RunDirectory& run) {
  const Json description = run.description();
  const runs::Status status = run.status();
  EarlierStart start;
  start.program = formats::field(description, "command", Command{});
  start.directory = formats::text_field(description, "directory");
  const bool is_in_sweep = sweep::is_sweep_run(run.path());
  const auto element = is_in_sweep ? std::nullopt : array_element(run);
  const Path script = (element || is_in_sweep ? run.path().parent_path() : run.path()) / "job.sbatch";
  if (const auto record = runs::read_launch(run)) {
    static_cast<runs::LaunchRecord&>(start) = *record;
    // Without these options, the number came from what was free or visible at that time.
    const auto attempts = runs::read_attempts(run);
    const bool is_stated = has_launch_option(start.options, "gpus") || has_launch_option(start.options, "devices") ||
                           has_launch_option(start.options, "nnodes");
    if (start.command == "run" && status.job_id.empty() && !is_stated && !attempts.empty())
      start.options.push_back(fmt::format("--gpus={}", attempts.back().gpus));
  } else if (!status.job_id.empty() && std::filesystem::exists(script)) {
    start.element = element;
    read_job_script(script, run, start);
  } else {
    read_attempted(run, start);
    start.secrets = secret_names_in(start.program);
  }
  start.was_in_own_job = start.command == "run" && !status.job_id.empty();
  return start;
}

Path snapshot_of(const runs::RunDirectory& run, const EarlierStart& start) {
  if (start.snapshot.empty()) return {};
  // It is in the run or in the run's sweep, and so moves with it.
  const Path moved = core::absolute_path(run.path() / Path(start.snapshot).lexically_relative(start.run_dir));
  return std::filesystem::exists(moved) ? moved : Path(start.snapshot);
}

}  // namespace gputrain::launch
