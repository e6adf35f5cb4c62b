#pragma once

#include <optional>
#include <string>

#include "gputrain/core/environment.h"
#include "gputrain/core/process.h"

namespace gputrain::launch {

/// What can be told of a program from its command line and files, before it runs.
struct ProgramTraits {
  bool is_trainer = false;  ///< gputrain-train or gputrain-finetune
  bool uses_library = false;
  bool uses_trainer = false;
  bool is_python = false;
  /// It is linked with MPI itself, or its script names a package that is.
  bool uses_mpi = false;
  /// torchrun or accelerate, or a shell script that calls one. It is started once a node.
  bool starts_own_ranks = false;
  /// Which of the two such a script calls.
  std::string wrapped_launcher;
  /// It is built on the Trainer, or asks the Python helper for its checkpoint. One whose text does not show this
  /// is known to be resumable once it has asked.
  bool resumable = false;
  /// Its text leaves that open: it names gputrain, or runs Python code that cannot be read beforehand.
  bool may_resume = false;
  /// It has gputrain-train's options, with --config and --check.
  bool has_command_line = false;
};

ProgramTraits inspect_program(const Command& program, const Environment& environment);

/// The value of `--name VALUE` or `--name=VALUE` among a program's arguments; the last one counts.
std::optional<std::string> option_in(const Command& program, const std::string& name);
/// `program` with every value of that option replaced.
Command with_option(Command program, const std::string& name, const std::string& value);

/// The run directory that a program built on the Trainer names itself, on its command line or in its config file.
std::optional<std::string> own_run_directory(const Command& program, const ProgramTraits& traits);

/// A name for the run, safe in a path: the model's, the script's or the program's.
std::string short_name(const Command& program);

}  // namespace gputrain::launch
