#pragma once

#include <string>
#include <vector>

#include "gputrain/core/process.h"

namespace gputrain::launch {

/// What tells one setting from another: "batch-size" for --batch_size, --batch-size=8 and Hydra's +batch_size=8.
std::string setting_name(const std::string& word);

struct ChangedProgram {
  struct Change {
    std::string name;
    /// Empty if the setting was not there, or is now left out.
    Command before;
    Command now;
  };

  Command program;
  /// One for each setting that was named, even if it had that value already.
  std::vector<Change> changes;
};

/// `program` without the settings that `dropped` names, and with those of `words` in place of their old values. A
/// setting keeps its place and its spelling. Throws where it is unclear which words are its old value.
ChangedProgram change_arguments(const Command& program, const Command& words, const std::vector<std::string>& dropped);

}  // namespace gputrain::launch
