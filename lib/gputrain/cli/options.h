#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gputrain/cli/config_file.h"
#include "gputrain/core/clock.h"

namespace gputrain::cli {

struct Option {
  std::string name;   ///< Without dashes. "nodes,N" adds a short form.
  std::string value;  ///< What the help calls its value; empty for a switch.
  std::string help;
  std::string default_value;  ///< The default, if there is one.
  bool repeats = false;

  std::string long_name() const { return name.substr(0, name.find(',')); }
};

/// An option that is on or off. One that is on by default takes yes or no, so that it can be switched off.
Option switch_option(const std::string& name, const std::string& help, bool is_on);

/// All that a command accepts. Parsing, help and shell completion are made from it.
struct Usage {
  enum class Rest { nothing, words, program };

  std::string command;
  std::string synopsis;
  std::string summary;
  std::vector<Option> options;
  std::vector<std::string> examples;
  /// What may follow the options.
  Rest rest = Rest::nothing;
  /// Other spellings, each with the option that it stands for.
  std::map<std::string, std::string> aliases;
  /// Keeps unknown options, for a command that hands them on.
  bool passes_unknown = false;

  /// "run" for "gputrain run".
  std::string name() const { return command.substr(command.find(' ') + 1); }
};

std::string help_text(const Usage& usage);

/// A parsed command line. Errors name the option, or the file and line that set it.
class Arguments {
 public:
  Arguments(Usage usage, const std::vector<std::string>& line);

  /// Takes from `entries` the options that are not set yet. Throws on an unknown name.
  void fill(const std::vector<ConfigEntry>& entries);
  void set(const std::string& name, std::string value);

  const Usage& usage() const { return usage_; }
  bool accepts(const std::string& name) const;
  /// Whether it was given, in place of being left at its default.
  bool has(const std::string& name) const { return values_.contains(name); }
  /// "--lr", or "lr (FILE, line 3)".
  std::string label(const std::string& name) const;

  bool flag(const std::string& name) const;
  /// The value, the default, or "".
  std::string text(const std::string& name) const;
  std::vector<std::string> all(const std::string& name) const;
  std::string choice(const std::string& name, const std::vector<std::string>& choices) const;
  /// Each of these is empty if the option has neither a value nor a default.
  std::optional<std::int64_t> integer(const std::string& name, std::int64_t min, std::int64_t max) const;
  std::optional<double> number(const std::string& name, double min, double max) const;
  std::optional<Seconds> duration(const std::string& name) const;

  /// The words, or the program and its arguments, after the options.
  const std::vector<std::string>& rest() const { return rest_; }
  const std::vector<std::string>& unknown() const { return unknown_; }
  /// The error for an option that this command does not have.
  [[noreturn]] void refuse_unknown(const std::string& written) const;

 private:
  struct Value {
    std::vector<std::string> texts;
    std::string where;
  };

  const Option* find(const std::string& name) const;
  void parse(const std::vector<std::string>& line);
  void take(const std::string& written, const std::vector<std::string>& values, bool is_separate);

  Usage usage_;
  std::map<std::string, Value> values_;
  std::vector<std::string> rest_;
  std::vector<std::string> unknown_;
};

}  // namespace gputrain::cli
