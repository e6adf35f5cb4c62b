#include "gputrain/launch/sweep/program_interface.h"

#include <algorithm>
#include <regex>
#include <set>

#include "gputrain/core/text.h"
#include "gputrain/launch/python_imports.h"
#include "gputrain/launch/sources.h"

namespace gputrain::sweep {

namespace {

using Kind = launch::Invocation::Kind;

bool mentions(std::string_view text, std::string_view phrase) { return text.find(phrase) != std::string_view::npos; }

// A file that the script includes sees its arguments too, and so does a `for` without a list.
bool shell_reads_arguments(const std::string& script) {
  static const std::regex use(
      R"(\$\{?[@*1-9!]|getopts|BASH_ARGV|\bfor +\w+ *(;|\n|do\b)|(^|[\s;&])(source|\.) +(?!\S*(activate|conda\.sh|rc)\b))");
  return std::regex_search(script, use);
}

// Any other package might read the command line for the script.
bool python_reads_arguments(const std::string& code, const launch::Sources& sources) {
  const auto known = core::words_of(
      "__future__ PIL collections copy csv cv2 dataclasses datetime functools glob gputrain itertools json logging "
      "math matplotlib numpy os pandas pathlib pickle random re scipy shutil sklearn sys time timm torch torchvision "
      "tqdm typing warnings yaml");
  std::set<std::string> harmless(known.begin(), known.end());
  harmless.insert("");  // a relative import
  for (const auto& [file, text] : sources.python) harmless.insert({file.stem(), file.parent_path().filename()});
  const auto is_harmless = [&](const std::string& name) { return harmless.contains(name.substr(0, name.find('.'))); };
  return sources.is_incomplete || mentions(code, "argv") || mentions(code, "exec(") || mentions(code, "__import__") ||
         !std::ranges::all_of(launch::python_imports(code), is_harmless);
}

std::string why_deaf(const launch::Sources& sources, const std::string& code, const Environment& environment) {
  const launch::Invocation& call = sources.calls.front();
  if (call.kind == Kind::shell_text) {
    if (!shell_reads_arguments(call.entry)) return "the text after -c does not use \"$@\"";
    return call.arguments.empty() ? "the shell takes the first word after its text for its own name" : "";
  }
  const Path file = core::absolute_path(
      call.kind == Kind::program ? core::find_program(call.entry, environment).value_or(call.entry) : Path(call.entry));
  if (sources.shell.contains(file))
    return shell_reads_arguments(core::read_file(file)) ? "" : call.entry + " does not pass on \"$@\"";
  const bool is_python = call.kind == Kind::python_module || call.kind == Kind::python_text;
  if ((!is_python && !sources.python.contains(file)) || python_reads_arguments(code, sources)) return "";
  return (call.kind == Kind::python_text ? "the text after -c" : call.entry) + " reads no arguments";
}

bool gives_hydra_the_directory(const std::string& script) {
  static const std::regex bare(R"(hydra\.run\.dir="?(\$\{?GPUTRAIN_RUN_DIR|\{run_dir\}))");
  return std::regex_search(script, bare);
}

}  // namespace

ProgramInterface::OptionKind ProgramInterface::kind_of(const std::string& option) const {
  const auto at = std::min({code.find('"' + option + '"'), code.find('\'' + option + '\''),
                            code.find('"' + option + "/--no-"), code.find('\'' + option + "/--no-")});
  if (at == std::string::npos) return OptionKind::undeclared;
  std::string call;
  int depth = 1;
  for (std::size_t i = at; i < code.size() && depth > 0; ++i) {
    depth += code[i] == '(' ? 1 : code[i] == ')' ? -1 : 0;
    if (code[i] != ' ') call += code[i];
  }
  if (mentions(call, "BooleanOptionalAction") || mentions(call, "/--no-")) return OptionKind::flag_with_opposite;
  if (mentions(call, "store_true") || mentions(call, "store_false") || mentions(call, "is_flag=True"))
    return OptionKind::flag;
  for (const char* count : {"nargs='+'", "nargs='*'", R"(nargs="+")", R"(nargs="*")"}) {
    if (mentions(call, count)) return OptionKind::list;
  }
  const std::size_t line = code.rfind('\n', at) + 1;
  const bool is_of_click = mentions(code.substr(line, at - line), "click");  // which understands "false"
  const bool is_bool = mentions(call, "type=bool,") || mentions(call, "type=bool)");
  return is_bool && !is_of_click ? OptionKind::bool_of_text : OptionKind::other;
}

ProgramInterface inspect_interface(const Command& program, const launch::ProgramTraits& traits,
                                   const Environment& environment) {
  ProgramInterface found{.switches_take_values = traits.is_trainer || traits.has_command_line};
  if (traits.uses_library) return found;
  // What the command's last words reach shows where a word that is added to it turns up.
  const std::string probe = "--gputrain-probe";
  const launch::Sources sources = launch::find_sources(core::concatenated(program, {probe}), environment);
  launch::Sources as_given = sources;
  const launch::Invocation& first = as_given.calls.front() = launch::parse_invocation(program);
  for (const auto& [file, text] : sources.python) found.code += text + "\n";
  if (first.kind == Kind::python_text) found.code += first.entry;
  found.deaf_because = why_deaf(as_given, found.code, environment);

  bool reaches_python = false;
  for (const launch::Invocation& call : sources.calls) {
    if (std::ranges::count(call.arguments, probe) == 0) continue;
    const bool is_shell = call.kind == Kind::shell_text || call.kind == Kind::shell_script;
    reaches_python |= !is_shell && (call.kind != Kind::program || sources.shell.empty());
    found.switches_take_values |= launch::inspect_program({call.entry}, environment).is_trainer;
  }
  const bool has_own_parser = mentions(found.code, "parse_args") || mentions(found.code, "parse_known_args");
  found.uses_hydra = reaches_python && !has_own_parser && mentions(found.code, "hydra.main");
  found.takes_overrides =
      found.uses_hydra || (reaches_python && !has_own_parser && mentions(found.code, ".from_cli()"));
  found.needs_plain_directory = first.kind == Kind::shell_text && gives_hydra_the_directory(first.entry);
  for (const Path& file : sources.shell)
    found.needs_plain_directory |= gives_hydra_the_directory(core::read_file(file));
  return found;
}

}  // namespace gputrain::sweep
