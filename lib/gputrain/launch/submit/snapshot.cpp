#include "gputrain/launch/submit/snapshot.h"

#include <algorithm>

#include "gputrain/core/log.h"
#include "gputrain/launch/program.h"
#include "gputrain/launch/sources.h"

namespace gputrain::launch {

namespace {

namespace fs = std::filesystem;

void copy_into(const Path& file, const Path& target) {
  core::make_directories(target.parent_path());
  if (!fs::exists(target) || !fs::equivalent(file, target))
    fs::copy_file(file, target, fs::copy_options::overwrite_existing);
}

void link_other_files(const Path& live, const Path& copy, bool is_in_package) {
  is_in_package |= fs::exists(copy / "__init__.py");
  for (const auto& entry : fs::directory_iterator(is_in_package ? live : copy)) {
    const Path name = entry.path().filename();
    if (fs::is_directory(copy / name)) {
      link_other_files(live / name, copy / name, is_in_package);
    } else if (!fs::exists(copy / name) && name != "__pycache__" && !holds_no_code(live / name) &&
               !core::stays_inside(copy.lexically_relative(live / name))) {
      fs::create_symlink(live / name, copy / name);
    }
  }
}

}  // namespace

Command keep_config(const Command& program, const runs::RunDirectory& run) {
  const auto config = option_in(program, "--config");
  if (!config || !fs::is_regular_file(*config)) return program;
  const Path copy = run.path() / "config" / Path(*config).filename();
  copy_into(*config, copy);
  return with_option(program, "--config", copy);
}

void take_snapshot(const Path& snapshot) {
  constexpr int kMaxEntries = 200'000;
  const Path here = fs::current_path();
  core::try_remove(snapshot);
  int seen = 0;
  for (auto entry = fs::recursive_directory_iterator(here, fs::directory_options::skip_permission_denied);
       entry != fs::end(entry); ++entry) {
    if (++seen > kMaxEntries)
      throw InputError(fmt::format("{} has over {} files, too many for --snapshot", here.string(), kMaxEntries),
                       "submit from the folder of the code, with the data outside it");
    if (entry->is_directory() &&
        (entry->path() == snapshot.parent_path() || entry->path() == snapshot || holds_no_code(entry->path())))
      entry.disable_recursion_pending();
    if (is_source(entry->path())) copy_into(entry->path(), snapshot / entry->path().lexically_relative(here));
  }
  core::make_directories(snapshot);
}

void copy_snapshot(const Path& earlier, const Path& snapshot) {
  if (!fs::is_directory(earlier) || core::stays_inside(snapshot.parent_path().lexically_relative(earlier)))
    throw InputError(earlier.string() + " is not a snapshot", "give the folder `snapshot` of an earlier run");
  if (fs::exists(snapshot) && fs::equivalent(earlier, snapshot)) return;
  core::try_remove(snapshot);
  fs::copy(earlier, snapshot, fs::copy_options::recursive | fs::copy_options::copy_symlinks);
}

Command from_snapshot(const Command& program, const Path& snapshot) {
  const Path here = fs::current_path();
  Command copied = program;
  for (std::size_t i = 0; i < program.size(); ++i) {
    const bool is_own_program = i == 0 && program[0].find('/') != std::string::npos &&
                                !Path(program[0]).filename().string().starts_with("python");
    if (!is_own_program && !(is_source(program[i]) && (program[i].ends_with(".py") || program[i].ends_with(".sh"))))
      continue;
    const Path inside = core::absolute_path(program[i]).lexically_relative(here);
    if (!core::stays_inside(inside)) {
      if (is_own_program) continue;
      throw InputError(program[i] + " is outside the current folder, which is what --snapshot copies",
                       "submit from a folder that holds it");
    }
    if (!fs::exists(snapshot / inside)) copy_into(program[i], snapshot / inside);
    copied[i] = snapshot / inside;
  }
  // Hydra adds this folder after its plugins have run, so ours does not see it.
  for (const char* option : {"--config-dir", "-cd"}) {
    const auto folder = option_in(program, option);
    const Path inside = folder ? core::absolute_path(*folder).lexically_relative(here) : "..";
    if (core::stays_inside(inside) && fs::exists(snapshot / inside))
      copied = with_option(copied, option, core::absolute_path(snapshot / inside));
  }
  return copied;
}

void link_package_data(const Path& snapshot) { link_other_files(fs::current_path(), snapshot, false); }

void warn_if_snapshot_is_bypassed(const Command& program, const Environment& environment) {
  const auto drops_path = [](const std::string& assignment) {
    return assignment.starts_with("PYTHONPATH=") && assignment.find("$PYTHONPATH") == std::string::npos;
  };
  for (const Invocation& call : find_sources(program, environment).calls) {
    const bool replaces_path = std::ranges::any_of(call.assignments, drops_path);
    if (!replaces_path && !call.is_isolated) continue;
    return core::log_warning(fmt::format("the program {}, so Python may run your live code in spite of --snapshot",
                                         replaces_path ? "replaces PYTHONPATH" : "gives Python -I, -E or -S"),
                             replaces_path
                                 ? "add to that variable, as in PYTHONPATH=src:$PYTHONPATH, or set it before you submit"
                                 : "leave that option out");
  }
}

}  // namespace gputrain::launch
