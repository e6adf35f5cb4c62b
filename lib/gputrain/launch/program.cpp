#include "gputrain/launch/program.h"

#include <algorithm>
#include <cstring>

#include "gputrain/cli/config_file.h"
#include "gputrain/core/error.h"
#include "gputrain/core/mapped_file.h"
#include "gputrain/launch/python_imports.h"
#include "gputrain/launch/sources.h"

namespace gputrain::launch {

namespace {

bool file_mentions(const Path& file, std::string_view text) {
  // A program's imported symbols stand near its start.
  constexpr std::size_t kSearched = std::size_t{16} << 20U;
  try {
    const core::MappedFile mapped(file);
    const std::string_view bytes = mapped.bytes().substr(0, kSearched);
    return !bytes.empty() && ::memmem(bytes.data(), bytes.size(), text.data(), text.size()) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

bool has_any(std::string_view text, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(phrases, [&](auto phrase) { return text.find(phrase) != std::string_view::npos; });
}

bool names_trainer(const Path& program) {
  return program.filename() == "gputrain-train" || program.filename() == "gputrain-finetune";
}

bool asks_for_checkpoint(const std::string& script) {
  if (!has_any(script, {"gputrain"})) return false;
  if (has_any(script, {"latest_checkpoint", "gputrain.huggingface", "gputrain.lightning", "gputrain.Run"})) return true;
  const auto imports = python_imports(script);
  return std::ranges::count(imports, "gputrain.Run") > 0;
}

void inspect_sources(const Sources& sources, ProgramTraits& traits) {
  const auto leaves_open = [](std::string_view code) {
    return has_any(code, {"gputrain", "import_module", "__import__", "runpy", "exec(", "instantiate("});
  };
  traits.may_resume = sources.is_incomplete;
  for (const auto& [file, text] : sources.python) {
    traits.resumable |= asks_for_checkpoint(text);
    traits.may_resume |= leaves_open(text);
  }
  for (const Invocation& call : sources.calls) {
    traits.may_resume |=
        call.kind == Invocation::Kind::python_text ? leaves_open(call.entry) : names_trainer(call.entry);
    if (call.launcher.empty() || call.entry.empty()) continue;
    if (!traits.starts_own_ranks && &call != &sources.calls.front()) traits.wrapped_launcher = call.launcher[0];
    traits.starts_own_ranks = true;
  }
}

}  // namespace

ProgramTraits inspect_program(const Command& program, const Environment& environment) {
  ProgramTraits traits;
  const std::string name = Path(program.at(0)).filename();
  const auto has_word = [&](const char* word) { return std::ranges::count(program, word) > 0; };
  traits.is_trainer = names_trainer(name);
  traits.starts_own_ranks = name == "torchrun" || name == "accelerate" || has_word("torch.distributed.run") ||
                            has_word("torch.distributed.launch");
  traits.is_python = name.starts_with("python") || name.ends_with(".py");
  if (const auto file = traits.is_python ? std::nullopt : core::find_program(program[0], environment)) {
    traits.uses_library = file_mentions(*file, "libgputrain.so") || file_mentions(*file, "libgputrain_private.so");
    traits.resumable = traits.uses_trainer = traits.uses_library && file_mentions(*file, "_ZN8gputrain7Trainer3fit");
    traits.resumable |= traits.uses_library && file_mentions(*file, "_ZN8gputrain3Run9next_step");
    traits.uses_mpi = file_mentions(*file, "libmpi");
    traits.has_command_line = traits.uses_library && file_mentions(*file, "_ZN8gputrain11CommandLine3run");
  }
  for (const std::string& word : program) {
    for (const char* package : {"mpi4py", "horovod"})
      traits.uses_mpi |=
          word.find(package) != std::string::npos || (word.ends_with(".py") && file_mentions(word, package));
  }
  if (!traits.uses_library) inspect_sources(find_sources(program, environment), traits);
  return traits;
}

std::optional<std::string> option_in(const Command& program, const std::string& name) {
  std::optional<std::string> value;
  for (std::size_t i = 1; i < program.size(); ++i) {
    if (program[i - 1] == name) value = program[i];
    if (program[i].starts_with(name + "=")) value = program[i].substr(name.size() + 1);
  }
  return value;
}

Command with_option(Command program, const std::string& name, const std::string& value) {
  for (std::size_t i = 1; i < program.size(); ++i) {
    if (program[i - 1] == name) program[i] = value;
    if (program[i].starts_with(name + "=")) program[i] = name + "=" + value;
  }
  return program;
}

std::optional<std::string> own_run_directory(const Command& program, const ProgramTraits& traits) {
  if (!traits.uses_library) return std::nullopt;
  if (auto given = option_in(program, "--run-dir")) return given;
  const auto config = traits.is_trainer || traits.has_command_line ? option_in(program, "--config") : std::nullopt;
  if (!config) return std::nullopt;
  const auto entries = cli::read_config(*config);
  const auto found = std::ranges::find(entries, "run-dir", &cli::ConfigEntry::key);
  return found == entries.end() ? std::nullopt : std::optional(found->value);
}

std::string short_name(const Command& program) {
  const auto script = std::ranges::find_if(
      program, [](const std::string& word) { return word.ends_with(".py") || word.ends_with(".sh"); });
  std::string name = Path(script != program.end() ? *script : program.at(0)).stem();
  if (name == "gputrain-train") name = option_in(program, "--model").value_or("train");
  if (name == "gputrain-finetune") {
    const std::string model = option_in(program, "--model").value_or("finetune");
    name = core::absolute_path(model.substr(0, model.find('@'))).filename();
  }
  std::erase_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '_'; });
  return name.empty() || name[0] == '-' ? "run" : name.substr(0, 40);
}

}  // namespace gputrain::launch
