#include "gputrain/cli/profiles.h"

#include <regex>
#include <sys/stat.h>
#include <unistd.h>

#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/text.h"

namespace gputrain::cli {

namespace {

using Entries = std::vector<ConfigEntry>;

constexpr int kProfileFormat = 1;

std::optional<Path> site_profile(const Environment& environment) {
  // The installed one comes first, so that a variable cannot lift its locks.
  for (const Path& file : {core::install_prefix() / "etc/gputrain/site.conf", Path("/etc/gputrain/site.conf")}) {
    if (std::filesystem::exists(file)) return file;
  }
  return environment.get("GPUTRAIN_SITE_PROFILE");
}

std::optional<Path> project_profile() {
  for (Path folder = std::filesystem::current_path();; folder = folder.parent_path()) {
    Path file = folder / "gputrain.conf";
    struct stat facts{};
    if (::stat(file.c_str(), &facts) == 0) {
      // A profile can name commands to run.
      if (facts.st_uid == ::getuid() || facts.st_uid == 0) return file;
      core::log_warning(file.string() + " belongs to another user, and is not read", "copy it if you trust it");
    }
    if (folder == folder.parent_path()) return std::nullopt;
  }
}

std::vector<Path> profile_files(const Environment& environment) {
  std::vector<Path> files;
  if (const auto site = site_profile(environment)) files.push_back(*site);
  const Path user = environment.user_folder("XDG_CONFIG_HOME", ".config") / "gputrain/profile.conf";
  if (::access(user.c_str(), F_OK) == 0) files.push_back(user);
  if (const auto project = project_profile()) files.push_back(*project);
  return files;
}

// Paths in a shared profile differ from user to user, as in /scratch/$USER.
std::string expand_path(const ConfigEntry& entry, const Environment& environment) {
  static const std::regex variable(R"(^~|\$\{(\w{1,100})\}|\$(\w{1,100}))");
  std::string rest = entry.value;
  std::string expanded;
  for (std::smatch match; std::regex_search(rest, match, variable); rest = match.suffix()) {
    const std::string name = match.str() == "~" ? "HOME" : match.str(1) + match.str(2);
    if (!environment.has(name))
      throw InputError(fmt::format("{} uses ${}, which is not set", entry.where, name),
                       "set it, or write the path out");
    expanded += match.prefix().str() + environment.text(name);
  }
  return expanded + rest;
}

// Keeps the entries that this command has a use for.
Entries read_profile(const Path& file, const Arguments& arguments, const ProfileRules& rules,
                     const Environment& environment) {
  Entries entries;
  for (ConfigEntry& entry : read_config(file)) {
    if (entry.key == "format-version") {
      if (core::parse_integer(entry.value) == kProfileFormat) continue;
      throw InputError(fmt::format("{} asks for format {}", entry.where, entry.value), "load a later gputrain");
    }
    if (entry.key != "locked") rules.check_name(entry);
    if (entry.key != "locked" && !arguments.accepts(entry.key)) continue;

    if (std::ranges::count(rules.paths, entry.key) > 0) entry.value = expand_path(entry, environment);
    entries.push_back(entry);
  }
  return entries;
}

void enforce_locks(Arguments& arguments, const Entries& site, const ConfigEntry& locks, const ProfileRules& rules) {
  Arguments fixed(arguments.usage(), {});
  fixed.fill(site);
  const std::string remedy = "leave it out, or ask the site's administrators";
  for (const std::string& name : core::words_of(core::replace_all(locks.value, ",", " "))) {
    const auto& options = arguments.usage().options;
    const auto option = std::ranges::find(options, name, &Option::long_name);
    if (option != options.end() &&
        (option->value.empty() ? arguments.flag(name) != fixed.flag(name) : arguments.text(name) != fixed.text(name))) {
      throw InputError(
          fmt::format("{} cannot be changed here: this site has locked it ({})", arguments.label(name), locks.where),
          remedy);
    }
    if (const auto other = rules.find_bypass(name, arguments, fixed)) {
      throw InputError(fmt::format("{} would change {}, and this site has locked it ({})", *other, name, locks.where),
                       remedy);
    }
  }
}

}  // namespace

void fill_from_profiles(Arguments& arguments, const ProfileRules& rules, const Environment& environment) {
  const auto files = profile_files(environment);
  const auto site = site_profile(environment);
  for (auto file = files.rbegin(); file != files.rend(); ++file) {
    Entries entries = read_profile(*file, arguments, rules, environment);
    const auto found = std::ranges::find(entries, "locked", &ConfigEntry::key);
    const auto locks = found == entries.end() ? std::nullopt : std::optional(*found);
    if (locks && *file != site)
      throw InputError(locks->where + " locks settings, which only a site's profile can", "remove that line");
    if (locks) entries.erase(found);
    arguments.fill(entries);
    if (locks) enforce_locks(arguments, entries, *locks, rules);
    for (const ConfigEntry& entry : entries) {
      if (*file == site && std::ranges::count(rules.limits, entry.key) > 0)
        enforce_locks(arguments, entries, {"locked", entry.key, entry.where}, rules);
    }
  }
}

}  // namespace gputrain::cli
