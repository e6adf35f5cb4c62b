#include "gputrain/datasets/hub.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/datasets/hub_client.h"
#include "gputrain/formats/json.h"

namespace gputrain::datasets {

namespace {

constexpr int kListingVersion = 1;

/// One repository in the cache. COMMIT/ holds the files, COMMIT.json lists them once all have arrived, and
/// refs/@REVISION holds the commit that a revision stood for when it was fetched.
class HubCopy {
 public:
  HubCopy(HubName name, const Environment& environment)
      : name_(std::move(name)), root_(cache_folder(environment) / "hub" / name_.folder()) {}

  const Path& root() const { return root_; }

  /// Empty if it has not been fetched.
  std::string commit() const {
    if (is_commit(name_.revision)) return name_.revision;
    const std::string stored = core::try_read_file(ref()).value_or("");
    return is_commit(stored) ? stored : "";
  }

  /// Empty if the listing is absent or damaged.
  std::vector<HubFile> files(const std::string& commit) const {
    const Json listing = formats::object_or_empty(core::try_read_file(root_ / (commit + ".json")).value_or(""));
    std::vector<HubFile> listed;
    try {
      if (formats::count_field(listing, "version") != kListingVersion) return {};
      for (const Json& file : listing.at("files")) {
        listed.push_back({file.at("path"), file.at("size"), file.at("algorithm"), file.at("digest")});
      }
    } catch (const Json::exception&) {
      return {};
    }
    return listed;
  }

  void record(const std::string& commit, const std::vector<HubFile>& files) const {
    Json listed = Json::array();
    for (const HubFile& file : files) {
      listed.push_back(
          {{"path", file.path}, {"size", file.size}, {"algorithm", file.algorithm}, {"digest", file.digest}});
    }
    core::replace_file(root_ / (commit + ".json"),
                       formats::to_text({{"version", kListingVersion}, {"files", listed}}, 1));
    core::make_directories(ref().parent_path());
    core::replace_file(ref(), commit);
  }

 private:
  Path ref() const { return root_ / "refs" / ("@" + percent_encoded(name_.revision)); }

  HubName name_;
  Path root_;
};

bool has_size(const Path& file, std::uintmax_t size) {
  std::error_code absent;
  return std::filesystem::file_size(file, absent) == size && !absent;
}

/// The repository's folder in the cache of Hugging Face's own programs.
Path in_hub_cache(const HubName& name, const Environment& environment) {
  const std::string chosen = environment.text("HF_HUB_CACHE");
  return core::absolute_path(chosen.empty() ? hub_home(environment) / "hub" : Path(chosen)) / name.folder();
}

/// Those programs download only the files that they need, so a snapshot may be no more than a tokenizer.
bool is_whole_model(const Path& folder) {
  const auto has = [&](const std::string& file) { return std::filesystem::exists(folder / file); };
  const Json shards = formats::object_field(
      formats::object_or_empty(core::try_read_file(folder / "model.safetensors.index.json").value_or("")),
      "weight_map");
  const bool has_shards = !shards.empty() && std::all_of(shards.begin(), shards.end(), [&](const Json& shard) {
    return shard.is_string() && has(shard.get<std::string>());
  });
  return has("config.json") && has("tokenizer_config.json") && (has("model.safetensors") || has_shards);
}

/// Links to a verified copy that this machine has already: in the Hub's own cache, or in another of our commits.
bool link_to_copy(const Download& source, const std::vector<Path>& copies, const Path& to,
                  const Environment& environment) {
  for (const Path& copy : copies) {
    if (!is_verified(source, copy, environment)) continue;
    const Path original = std::filesystem::canonical(copy);
    // A hard link outlives the other cache, but cannot lead to another file system.
    std::error_code failed;
    std::filesystem::create_hard_link(original, to, failed);
    if (failed) std::filesystem::create_symlink(original, to, failed);
    if (!failed) return true;
  }
  return false;
}

/// Gives those of `files` that must be downloaded into `folder`.
std::vector<HubFile> missing_files(const std::vector<HubFile>& files, const Path& folder, const Path& hub_cache,
                                   const HubClient& client, const Environment& environment) {
  const std::string commit = folder.filename();
  std::vector<HubFile> missing;
  for (const HubFile& file : files) {
    const Path path = folder / file.path;
    const Download source = client.source_of(commit, file);
    core::make_directories(path.parent_path());
    if (file.size == 0) core::replace_file(path, "");
    if (file.size == 0 || is_verified(source, path, environment)) continue;
    core::try_remove(path);
    std::vector<Path> copies = {hub_cache / "blobs" / percent_encoded(file.digest),
                                hub_cache / "snapshots" / commit / file.path};
    for (const auto& other : std::filesystem::directory_iterator(folder.parent_path())) {
      if (is_commit(other.path().filename())) copies.push_back(other.path() / file.path);
    }
    if (!link_to_copy(source, copies, path, environment)) missing.push_back(file);
  }
  return missing;
}

double bytes_in(const std::vector<HubFile>& files) {
  double bytes = 0;
  for (const HubFile& file : files) bytes += static_cast<double>(file.size);
  return bytes;
}

std::string describe_files(const std::vector<HubFile>& files) {
  return core::counted(std::ssize(files), "file") + " with " + core::format_bytes(bytes_in(files));
}

std::vector<HubFile> list_wanted(const HubClient& client, const HubName& name, const std::string& commit) {
  const std::vector<HubFile> all = client.files_of(commit);
  std::vector<HubFile> wanted = name.kind == "models" ? without_duplicates(all) : all;
  if (wanted.empty()) throw InputError(name.repository + " has no files", "check the name and the revision");
  if (wanted.size() < all.size()) {
    core::log_notice(fmt::format("leaving out {} with {}, such as copies of the weights in other formats",
                                 core::counted(std::ssize(all) - std::ssize(wanted), "file"),
                                 core::format_bytes(bytes_in(all) - bytes_in(wanted))));
  }
  return wanted;
}

void download_files(std::vector<HubFile> files, const Path& folder, const HubClient& client) {
  const Path partial = folder.parent_path() / (".partial-" + folder.filename().string());
  double needed = bytes_in(files);
  for (const HubFile& file : files) {
    std::error_code absent;
    const std::uintmax_t arrived = std::filesystem::file_size(partial / file.path, absent);
    if (!absent) needed -= static_cast<double>(arrived);
  }
  if (const auto room = static_cast<double>(std::filesystem::space(folder).available); needed > room) {
    throw Error(fmt::format("the download needs {}, but the disk of {} has only {} free", core::format_bytes(needed),
                            folder.parent_path().string(), core::format_bytes(room)),
                "free some space, or set GPUTRAIN_CACHE", Error::Kind::permanent);
  }
  std::ranges::stable_sort(files, {}, &HubFile::size);
  for (const HubFile& file : files) {
    core::make_directories((partial / file.path).parent_path());
    client.download(folder.filename(), file, partial / file.path);
    core::sync_file(partial / file.path);
    core::rename_path(partial / file.path, folder / file.path);
  }
  core::try_remove(partial);
}

}  // namespace

Path resolve_model(const std::string& model, const Environment& environment) {
  if (!is_hub_name(model)) return model;
  const HubName name = parse_hub_name(model);
  const HubCopy copy(name, environment);
  const std::string commit = copy.commit();
  const std::string remedy = "run `gputrain fetch " + model + "` on a machine that reaches the internet";
  if (const std::vector<HubFile> files = copy.files(commit); !files.empty()) {
    Path folder = copy.root() / commit;
    for (const HubFile& file : files) {
      // Scratch file systems purge single files.
      if (!has_size(folder / file.path, file.size)) {
        throw InputError((folder / file.path).string() + " is missing or has the wrong size", remedy);
      }
    }
    return folder;
  }
  const Path theirs = in_hub_cache(name, environment);
  const Path ref = theirs / "refs" / (name.revision.empty() ? "main" : name.revision);
  const std::string their_commit = commit.empty() ? core::try_read_file(ref).value_or("") : commit;
  Path snapshot = theirs / "snapshots" / core::trim(their_commit);
  if (is_commit(snapshot.filename()) && is_whole_model(snapshot)) return snapshot;
  throw InputError(model + " is not in " + cache_folder(environment).string(),
                   remedy + ", or set GPUTRAIN_CACHE to a cache that has it");
}

Path fetch_from_hub(const std::string& name, const Environment& environment) {
  const HubName parsed = parse_hub_name(name);
  const HubCopy copy(parsed, environment);
  const Path beside = copy.root().parent_path() / ("." + parsed.folder());
  const core::FileLock lock = lock_for_fetch(beside.string() + ".lock", name, std::chrono::hours(24));
  const HubClient client(parsed, beside.string() + ".answer", environment);

  // A name without a revision stays at its first commit, since queued and stopped runs depend on it.
  std::string commit = parsed.revision.empty() || is_commit(parsed.revision) ? copy.commit() : "";
  if (commit.empty()) {
    commit = client.commit_of(parsed.revision.empty() ? "main" : parsed.revision);
  } else if (parsed.revision.empty()) {
    core::log_notice(fmt::format("{0} stays at the commit that was fetched first; {0}@main is the newest", name));
  }
  std::vector<HubFile> files = copy.files(commit);
  if (files.empty()) files = list_wanted(client, parsed, commit);

  Path folder = copy.root() / commit;
  const std::vector<HubFile> missing =
      missing_files(files, folder, in_hub_cache(parsed, environment), client, environment);
  core::log_notice(missing.empty() ? fmt::format("{} is on this machine already, and whole", name)
                                   : fmt::format("{} has {}; {} must be downloaded", name, describe_files(files),
                                                 describe_files(missing)));
  download_files(missing, folder, client);
  copy.record(commit, files);
  return folder;
}

}  // namespace gputrain::datasets
