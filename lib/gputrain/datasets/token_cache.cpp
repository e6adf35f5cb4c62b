#include "gputrain/datasets/token_cache.h"

#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "gputrain/core/file_lock.h"
#include "gputrain/core/installation.h"
#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/formats/json.h"

namespace gputrain::datasets {

namespace {

using Tokens = std::shared_ptr<const TokenFile>;

constexpr std::chrono::hours kLongestPreparation(24);

Path preparation_step() { return core::shared_files() / "python/gputrain-tokens"; }

/// config.json is among them, since transformers chooses the tokenizer's class by it.
bool concerns_tokenizer(const std::string& name) {
  const auto is_part = [&](const char* part) { return name.find(part) != std::string::npos; };
  return name == "config.json" || name.ends_with(".model") || name.ends_with(".jinja") ||
         std::ranges::any_of(std::array{"token", "vocab", "merges", "tekken", "chat_template"}, is_part);
}

void add_files(formats::Checksum& checksum, const Path& folder, bool (*is_wanted)(const std::string&)) {
  std::set<Path> files;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    if (entry.is_regular_file() && is_wanted(entry.path().filename())) files.insert(entry.path());
  }
  for (const Path& file : files) checksum.add(file.filename().string() + formats::checksum_of_file(file));
}

/// Covers all that the tokens depend on. The data's suffix helps to say what its format is.
std::string cache_key(const TokenRequest& request) {
  formats::Checksum checksum;
  checksum.add(formats::checksum_of_file(request.data) + request.data.extension().string() + "/");
  if (!request.chat_template.empty()) checksum.add(formats::checksum_of_file(request.chat_template));
  add_files(checksum, request.model, concerns_tokenizer);
  add_files(checksum, request.model / "additional_chat_templates", concerns_tokenizer);
  add_files(checksum, preparation_step(), [](const std::string& name) { return name.ends_with(".py"); });
  return checksum.hex();
}

/// The command that starts a Python with transformers.
Command tokenizer_python(const Environment& environment) {
  if (const std::string chosen = environment.text("GPUTRAIN_TOKENIZER_PYTHON"); !chosen.empty()) {
    if (core::find_program(chosen, environment)) return {chosen};
    throw InputError("GPUTRAIN_TOKENIZER_PYTHON names " + chosen + ", which is no program", "correct it, or unset it");
  }
  const std::string built_with = core::try_read_file(core::shared_files() / "tokenizer-python.txt").value_or("");
  for (const Path& own : {core::install_prefix() / "dependencies/envs/tokenizer/bin/python", Path(built_with)}) {
    // The options keep the user's own packages out of it.
    if (own.is_absolute() && core::find_program(own, environment)) return {own, "-E", "-s"};
  }
  if (const auto found = core::find_program("python3", environment)) return {*found};
  throw InputError("turning text into tokens needs Python, and this gputrain was installed without one",
                   "set GPUTRAIN_TOKENIZER_PYTHON to a Python in which you ran `pip install transformers jinja2`");
}

void run_preparation(const TokenRequest& request, const Path& output, Environment environment) {
  Command command = core::concatenated(tokenizer_python(environment), {"-B", preparation_step() / "prepare_tokens.py",
                                                                       request.data, request.model, output});
  if (!request.chat_template.empty()) command.push_back(request.chat_template);
  environment.set("HF_HUB_OFFLINE", "1");
  environment.set("TRANSFORMERS_VERBOSITY", "error");
  // This often runs on a login node, which has many cores and many users.
  environment.set("OPENBLAS_NUM_THREADS", "1");
  environment.set_default("RAYON_NUM_THREADS", "4");
  const core::CommandResult result = core::run_command(command, environment, kLongestPreparation);
  if (result.code == 0) return;
  const Json failure = formats::object_or_empty(result.output.substr(result.output.rfind('\n') + 1));
  if (failure.contains("message")) {
    throw InputError(formats::text_field(failure, "message"), formats::text_field(failure, "remedy"));
  }
  const std::string_view errors = core::trim(result.errors);
  throw Error(
      fmt::format("the tokenizer {}: {:.500}", core::describe_exit(result.code), errors.substr(errors.rfind('\n') + 1)),
      "to see more, run: " + core::shell_join(command), Error::Kind::permanent);
}

Path seal_of_tokens(const Path& file) { return file.string() + ".checksum"; }

/// Null if it is absent or damaged. Scratch file systems purge single files.
Tokens open_cached(const Path& file, std::int64_t max_length) {
  const auto seal = core::try_read_file(seal_of_tokens(file));
  if (!seal) return nullptr;
  try {
    Tokens tokens = std::make_shared<const TokenFile>(file, max_length);
    return tokens->fingerprint() == *seal ? tokens : nullptr;
  } catch (const InputError&) {
    return nullptr;
  }
}

void prepare_tokens(const TokenRequest& request, const std::string& key, const Path& file, const Path& partial,
                    const Environment& environment) {
  core::log_notice("turning " + request.data.string() + " into tokens; later runs will find them in the cache");
  try {
    run_preparation(request, partial, environment);
    if (cache_key(request) != key) {
      throw InputError(request.data.string() + " or the tokenizer changed while it was being read",
                       "try again when it has been written");
    }
    core::replace_file(seal_of_tokens(file), TokenFile(partial, request.max_length).fingerprint());
    core::rename_path(partial, file);
  } catch (...) {
    core::try_remove(partial);
    throw;
  }
}

Tokens find_or_prepare(const TokenRequest& request, const Environment& environment) {
  const auto has = [&](const char* name) { return std::filesystem::exists(request.model / name); };
  // transformers would make up a tokenizer with an empty vocabulary.
  if (!has("tokenizer.json") && !has("tokenizer.model") && !(has("vocab.json") && has("merges.txt"))) {
    throw InputError(request.model.string() + " has no tokenizer",
                     "copy tokenizer.json and tokenizer_config.json into it, from the model that it was made from");
  }
  const std::string key = cache_key(request);
  const Path folder = cache_folder(environment) / "tokens";
  const Path file = folder / (key + ".tokens");
  if (Tokens tokens = open_cached(file, request.max_length)) return tokens;

  core::make_directories(folder);
  const Path lock_file = folder / ("." + key + ".lock");
  if (core::FileLock::is_held(lock_file)) core::log_notice("waiting for the tokens of " + request.data.string());
  const auto lock = core::FileLock::acquire(lock_file, kLongestPreparation);
  if (!lock) throw Error("another process has been preparing " + request.data.string() + " for a day", "end it");
  if (Tokens tokens = open_cached(file, request.max_length)) return tokens;
  // Without locks each process writes a file of its own, and all of them have the same bytes.
  const Path partial = folder / (".partial-" + key + (lock->enforced() ? "" : core::random_hex(8)));
  prepare_tokens(request, key, file, partial, environment);
  return std::make_shared<const TokenFile>(file, request.max_length);
}

}  // namespace

Tokens open_tokens(const TokenRequest& request, const Environment& environment) {
  if (request.max_length < 2) throw InputError("an example needs at least 2 tokens", "raise --seq-len");
  if (!std::filesystem::is_regular_file(request.data)) {
    const bool exists = std::filesystem::exists(request.data);
    throw InputError(request.data.string() + (exists ? " is not a file" : " does not exist"),
                     exists ? "give one file of JSON Lines or plain text; `cat` can join several" : "check the path");
  }
  Tokens tokens = is_token_file(request.data) ? std::make_shared<const TokenFile>(request.data, request.max_length)
                                              : find_or_prepare(request, environment);
  if (tokens->size() == 0) {
    throw InputError(
        fmt::format("{} has nothing to train on in the first {} tokens of any of its {}", request.data.string(),
                    request.max_length, core::counted(tokens->counts().records, "record")),
        "check that it is not empty, or raise --seq-len");
  }
  return tokens;
}

}  // namespace gputrain::datasets
