#include "gputrain/launch/rerun/rerun.h"

#include <algorithm>
#include <fmt/ranges.h>

#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/launch/code_record.h"
#include "gputrain/launch/profile.h"
#include "gputrain/launch/request.h"
#include "gputrain/launch/rerun/argument_change.h"
#include "gputrain/launch/rerun/earlier_start.h"
#include "gputrain/launch/rerun/own_outputs.h"
#include "gputrain/launch/submit/job_request.h"
#include "gputrain/launch/sweep/folder.h"
#include "gputrain/runs/provenance.h"
#include "gputrain/runs/remote.h"

namespace gputrain::launch {

namespace {

namespace fs = std::filesystem;

// They applied to that one start.
constexpr std::array kNotRepeated = {"run-dir", "scratch",           "detach",     "force",         "accept-changes",
                                     "json",    "dry-run",           "snapshot",   "snapshot-from", "array",
                                     "help",    "max-gpus-per-user", "login-nodes"};
constexpr std::array kHookOptions = {"on-finish", "on-stop", "on-failure", "on-mirror-failure"};

// The options that decide the same as `name`.
std::vector<std::string> rivals_of(const std::string& name) {
  static const std::vector<std::vector<std::string>> groups = {{"gpus", "devices", "gpus-per-node"},
                                                               {"ranks", "ranks-per-node", "ntasks", "ntasks-per-node"},
                                                               {"mem", "mem-per-gpu"},
                                                               {"cpus-per-task", "cpus-per-gpu"}};
  if (name == "sbatch") return {};
  const auto group =
      std::ranges::find_if(groups, [&](const auto& names) { return std::ranges::count(names, name) > 0; });
  return group == groups.end() ? std::vector{name} : *group;
}

bool is_same_mirror(const std::string& mirror, const std::string& other) {
  if (mirror.empty() || other.empty()) return false;
  return runs::is_local_destination(mirror) ? path_within(mirror, other).has_value()
                                            : (mirror + "/").starts_with(other.ends_with('/') ? other : other + "/");
}

class RerunPlanner {
 public:
  RerunPlanner(const runs::RunDirectory& run, const cli::Arguments& arguments, const Environment& environment)
      : run_(run),
        arguments_(arguments),
        environment_(environment),
        start_(read_earlier_start(run)),
        submits_(start_.command == "submit" || arguments.flag("submit")),
        usage_(submits_ ? submit_usage() : run_usage()) {}

  Rerun plan(const Command& changes) {
    const Command given = overrides();
    // The user's paths are from where she is now.
    std::optional<Path> named;
    if (arguments_.has("run-dir")) named = core::absolute_path(arguments_.text("run-dir"));
    if (named && path_within(*named, run_.path()) == Path(".")) named.reset();
    enter_directory();
    restore_secrets();
    follow_moves();
    const auto dropped = choose_options(given);
    result_.is_new = named || !changes.empty() || !dropped.empty();
    if (result_.is_new && !named && arguments_.has("run-dir")) refuse_place(run_.path(), "is the old run");
    result_.run_dir = run_.path();
    if (result_.is_new) make_new(named, changes, dropped);
    warn_of_other_code();
    if (start_.element) start_.options.push_back("--array=" + *start_.element);
    const Path folder = start_.element && !result_.is_new ? run_.path().parent_path() : result_.run_dir;
    result_.line =
        core::concatenated({usage_.name(), "--run-dir=" + folder.string()}, core::concatenated(start_.options, given));
    result_.line = core::concatenated(result_.line, core::concatenated({"--"}, start_.program));
    if (result_.is_new) check_mirror();
    return result_;
  }

 private:
  std::size_t erase_option(const std::string& name) {
    return std::erase_if(start_.options, [&](const std::string& word) { return setting_name(word) == name; });
  }
  std::string option_value(const std::string& name) const {
    return option_in(core::concatenated({""}, start_.options), "--" + name).value_or("");
  }

  Command overrides() const {
    const cli::Arguments target(usage_, {});
    Command words = given_options(arguments_, rerun_overrides());
    for (std::string& word : words) {
      const std::string name = setting_name(word);
      if (!target.accepts(name)) {
        throw InputError(fmt::format("--{} does not apply, because this run is started by `{}`", name, usage_.command),
                         submits_ ? "leave it out" : "leave it out, or add --submit to queue the run on Slurm");
      }
      const std::string value = word.substr(word.find('=') + 1);
      const bool is_path = name == "mirror" ? runs::is_local_destination(value)
                                            : (name == "template" || name == "container") && fs::exists(value);
      if (is_path) word = fmt::format("--{}={}", name, core::absolute_path(value).string());
    }
    return words;
  }

  void enter_directory() const {
    if (start_.program.empty() || start_.directory.empty())
      throw InputError(run_.path().string() + " has not recorded its command",
                       "start it with `gputrain run --run-dir DIRECTORY -- PROGRAM ARGS...`");
    if (core::join(start_.program, " ").find("\ufffd") != std::string::npos)
      throw InputError("the run's command had bytes that are not UTF-8, which its record has lost",
                       "start it with `gputrain run`");
    std::error_code error;
    fs::current_path(arguments_.has("directory") ? Path(arguments_.text("directory")) : start_.directory, error);
    if (!error) return;
    throw InputError(
        fmt::format("cannot work in {}: {}",
                    arguments_.has("directory") ? arguments_.text("directory") : start_.directory.string(),
                    error.message()),
        "the run's relative paths start there; if the project has moved, name its folder with --directory");
  }

  void restore_secrets() {
    for (const std::string& name : start_.secrets) {
      if (!environment_.has(name))
        throw InputError(fmt::format("the run's command had the value of {}, which was not recorded", name),
                         "set that variable again");
      for (Command* words : {&start_.program, &start_.options}) {
        for (std::string& word : *words) word = core::replace_all(word, "${" + name + "}", environment_.text(name));
      }
    }
  }

  // The run may have been moved or copied since it was started.
  void follow_moves() {
    Command& program = start_.program;
    const Path snapshot = snapshot_of(run_, start_);
    const bool takes_live_code = arguments_.flag("snapshot");
    if (!snapshot.empty()) {
      if (!takes_live_code && !fs::is_directory(snapshot))
        throw InputError(fmt::format("the run's snapshot, {}, is gone", snapshot.string()),
                         "add --snapshot to take a new one, of the code as it is now");
      program = with_moved_folder(program, start_.snapshot, takes_live_code ? fs::current_path() : snapshot);
    }
    start_.snapshot = takes_live_code ? Path() : snapshot;
    const bool has_moved = path_within(start_.run_dir, run_.path()) != Path(".");
    if (has_moved) program = with_moved_folder(program, start_.run_dir, run_.path());
    traits_ = inspect_program(program, core::with_own_programs(environment_));
    if (has_moved && !traits_.is_trainer) program = with_other_run(program, start_.run_dir, run_.path(), {});
    set_own_run_directory(run_.path());
  }

  void set_own_run_directory(const Path& folder) {
    const auto own = own_run_directory(start_.program, traits_);
    if (own && core::absolute_path(*own) != folder)
      start_.program = change_arguments(start_.program, {"--run-dir", folder}, {}).program;
  }

  void require_resources(const Command& given) {
    const bool has_size = std::ranges::any_of(std::array{"gpus", "devices", "gpus-per-node", "ranks", "ranks-per-node"},
                                              [&](const char* name) { return arguments_.has(name); });
    const auto nodes = core::parse_integer(option_value("nnodes")).value_or(1);
    if (nodes > 1)
      throw InputError(fmt::format("the run was started on {} machines, and `rerun` reaches only this one", nodes),
                       "use `gputrain run --nnodes` on each of them");
    const bool needs_job = start_.was_in_own_job && !environment_.has("SLURM_JOB_ID");
    if ((needs_job && !submits_) || ((needs_job || (submits_ && start_.command == "run")) && given.empty())) {
      throw InputError(start_.was_in_own_job
                           ? "the run was started inside a job of your own, whose options gputrain has not recorded"
                           : "the run has recorded no options for Slurm",
                       "add --submit with the resources, such as --nodes, --gpus-per-node, --time and --partition");
    }
    if (!start_.has_resources && !has_size)
      throw InputError("the run has not recorded its resources",
                       "name them with --gpus or --ranks; `--gpus 0` trains on the CPU");
    if (start_.has_unknown_template && !arguments_.has("template"))
      throw InputError("the run's job.sbatch has lines of your own, and its template was not recorded",
                       "name that file with --template");
    if (start_.is_partial) {
      core::log_warning("an earlier gputrain started this run, and recorded only its GPUs, ranks, CPUs and mirror",
                        "if it had --resumable, --container, --stage, --backend, --deadline or an --on-... command, "
                        "give those again");
    }
    // The script of an earlier release has the number of ranks that followed from the GPUs.
    const std::string gpus = option_value("gpus-per-node");
    if (has_size && gpus.substr(gpus.rfind(':') + 1) == option_value("ntasks-per-node"))
      erase_option("ntasks-per-node");
  }

  // Returns the names in --without that are the program's.
  std::vector<std::string> choose_options(const Command& given) {
    require_resources(given);
    old_mirror_ = option_value("mirror").empty() ? run_.status().mirror.destination : option_value("mirror");
    for (const char* name : kNotRepeated) erase_option(name);
    for (const std::string& word : given) {
      for (const std::string& name : rivals_of(setting_name(word))) erase_option(name);
    }
    if (submits_ && start_.command == "run") {
      const cli::Arguments target(usage_, {});
      std::erase_if(start_.options, [&](const std::string& word) { return !target.accepts(setting_name(word)); });
    }
    if (const std::string deadline = option_value("deadline");
        !deadline.empty() && core::parse_deadline(deadline, "--deadline", core::wall_time()) < core::wall_time()) {
      erase_option("deadline");
      core::log_warning("the run's deadline, " + deadline + ", has passed, and is left out",
                        "--deadline sets a new one");
    }
    if (!start_.snapshot.empty()) start_.options.push_back("--snapshot-from=" + start_.snapshot);
    std::vector<std::string> dropped;
    for (const std::string& name : arguments_.all("without")) {
      const bool is_programs = std::ranges::any_of(
          start_.program, [&](const std::string& word) { return setting_name(word) == setting_name(name); });
      if (is_programs || erase_option(setting_name(name)) == 0) dropped.push_back(name);
    }
    return dropped;
  }

  [[noreturn]] static void refuse_place(const Path& folder, const std::string& why) {
    throw InputError(fmt::format("the new run cannot go into {}, which {}", folder.string(), why),
                     "choose another --run-dir; to resume a run, name it and give no change");
  }

  Path new_directory(const std::optional<Path>& named) const {
    // Inside a sweep's folder it would be taken for one of the sweep's runs.
    const bool is_one_of_many = start_.element || sweep::is_sweep_run(run_.path());
    const Path parent = is_one_of_many ? run_.path().parent_path().parent_path() : run_.path().parent_path();
    Path folder = named.value_or(runs::RunDirectory::fresh_path(parent, short_name(start_.program)));
    if (path_within(folder, run_.path())) refuse_place(folder, "is in the old run");
    if (is_same_mirror(folder, old_mirror_)) refuse_place(folder, "is in the old run's mirror");
    if (fs::exists(folder) && !fs::is_empty(folder)) refuse_place(folder, "is not empty");
    return folder;
  }

  // What a setting was, if the command line did not say.
  std::string unstated_value(const std::string& name) const {
    const auto config =
        traits_.is_trainer || traits_.has_command_line ? option_in(start_.program, "--config") : std::nullopt;
    for (const cli::ConfigEntry& entry : config ? cli::read_config(*config) : std::vector<cli::ConfigEntry>{}) {
      if (entry.key == name) return fmt::format("{} in {}", entry.value, Path(*config).filename().string());
    }
    const std::string setting = formats::text_field(formats::object_field(run_.description(), "settings"), name);
    return setting.empty() ? "not given" : setting;
  }

  void make_new(std::optional<Path> named, const Command& changes, const std::vector<std::string>& dropped) {
    if (path_within(fs::current_path(), run_.path()))
      throw InputError("the run works inside its own run directory, so a new one would write there too",
                       "name another folder to work in with --directory");
    const ChangedProgram changed = change_arguments(start_.program, changes, dropped);
    std::set<std::string> chosen;
    for (const auto& [name, before, now] : changed.changes) {
      chosen.insert(name);
      if (before == now) continue;
      result_.differences.push_back(fmt::format("{} (was {})", now.empty() ? "no " + name : core::shell_join(now),
                                                before.empty() ? unstated_value(name) : core::shell_join(before)));
    }
    if (const auto own = option_in(changed.program, "--run-dir"); own && chosen.contains("run-dir")) {
      if (path_within(*own, run_.path())) refuse_place(*own, "is in the old run");
      if (traits_.uses_library && !named) named = core::absolute_path(*own);
    }
    result_.run_dir = new_directory(named);
    const Path folder = start_.element ? result_.run_dir / run_.path().filename() : result_.run_dir;
    // gputrain's own programs write only into their run directory.
    start_.program =
        traits_.is_trainer ? changed.program : with_other_run(changed.program, run_.path(), folder, chosen);
    if (!chosen.contains("run-dir")) set_own_run_directory(folder);
    if (!traits_.is_trainer) check_outputs_are_new(start_.program, folder, chosen);
    for (std::size_t i = 0; i < changed.program.size(); ++i) {
      if (start_.program.at(i) != changed.program[i])
        result_.differences.push_back(fmt::format("{} (was {})", start_.program[i], changed.program[i]));
    }
    if (std::ranges::count(start_.options, "--resumable") > 0 && start_.program == changed.program) {
      core::log_warning("the program resumes by itself, and no argument names its run directory",
                        "unless it saves in $GPUTRAIN_RUN_DIR, give it another folder, or it goes on from the old run");
    }
    separate_options(folder);
  }

  void separate_options(const Path& folder) {
    if (erase_option("mirror") > 0) {
      // A hook may switch off the machine, which was safe only because of the mirror.
      std::size_t hooks = 0;
      for (const char* name : kHookOptions) hooks += erase_option(name);
      core::log_warning(fmt::format("the new run has no mirror{}, because {} belongs to the old one",
                                    hooks > 0 ? " and no --on-... commands" : "", old_mirror_),
                        "give it its own with --mirror");
    }
    for (const char* name : kHookOptions) {
      const Command hook = {"sh", "-c", option_value(name)};
      try {
        with_other_run(hook, run_.path(), folder, {});
      } catch (const InputError&) {
        throw InputError(fmt::format("the run's --{} names the old run directory", name),
                         fmt::format("give a new --{0}, or add --without {0}", name));
      }
    }
  }

  // A profile may name one too. A new run would be restored from it.
  void check_mirror() const {
    cli::Arguments complete(usage_, {result_.line.begin() + 1, result_.line.end()});
    apply_profiles(complete, environment_);
    if (is_same_mirror(complete.text("mirror"), old_mirror_) || is_same_mirror(complete.text("mirror"), run_.path()))
      throw InputError(
          fmt::format("{} is {}, which belongs to the old run", complete.label("mirror"), complete.text("mirror")),
          "give the new run its own with --mirror");
  }

  // On a resume, the launcher says this itself.
  void warn_of_other_code() const {
    if (!result_.is_new) return;
    const auto changed = CodeReader(environment_, !start_.snapshot.empty()).changed_files(run_, start_.program);
    if (changed.empty()) return;
    core::log_warning(fmt::format("changed since the old run started: {}", fmt::join(changed, ", ")),
                      "the new run uses these files as they are now, so it differs in more than your change");
  }

  const runs::RunDirectory& run_;
  const cli::Arguments& arguments_;
  const Environment& environment_;
  EarlierStart start_;
  bool submits_;
  cli::Usage usage_;
  ProgramTraits traits_;
  std::string old_mirror_;
  Rerun result_;
};

}  // namespace

std::vector<cli::Option> rerun_overrides() {
  constexpr std::array kLeftOut = {"run-dir",         "scratch",       "dry-run",     "array",
                                   "max-array-width", "snapshot-from", "nnodes",      "node-rank",
                                   "master-addr",     "master-port",   "login-nodes", "max-gpus-per-user"};
  std::vector<cli::Option> options;
  for (const cli::Usage& usage : {run_usage(), submit_usage()}) {
    for (const cli::Option& option : usage.options) {
      const std::string name = option.long_name();
      if (std::ranges::count(kLeftOut, name) == 0 && std::ranges::count(options, name, &cli::Option::name) == 0)
        options.push_back({name, option.value, fmt::format("as for `{}`", usage.command), "", option.repeats});
    }
  }
  return options;
}

Rerun plan_rerun(const runs::RunDirectory& run, const cli::Arguments& arguments, const Command& changes,
                 const Environment& environment) {
  return RerunPlanner(run, arguments, environment).plan(changes);
}

}  // namespace gputrain::launch
