#pragma once

#include <string>

#include "gputrain/launch/program.h"

namespace gputrain::sweep {

/// How a program takes settings, as far as its command line and its code show.
struct ProgramInterface {
  /// Why arguments at the end of the command would be lost. Empty unless that is certain.
  std::string deaf_because;
  /// It reads NAME=VALUE, as Hydra does, and not --NAME VALUE.
  bool takes_overrides = false;
  bool uses_hydra = false;
  /// A shell gives the run directory to Hydra without quotes, and Hydra refuses a "=" in such a value.
  bool needs_plain_directory = false;
  /// It has gputrain's own options, whose switches take true or false.
  bool switches_take_values = false;
  /// All its Python code.
  std::string code;

  enum class OptionKind { undeclared, other, flag, flag_with_opposite, bool_of_text, list };
  /// What argparse or Click is told about `option`. The opposite of --amp is --no-amp.
  OptionKind kind_of(const std::string& option) const;
};

ProgramInterface inspect_interface(const Command& program, const launch::ProgramTraits& traits,
                                   const Environment& environment);

}  // namespace gputrain::sweep
