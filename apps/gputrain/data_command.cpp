#include "../data/usage.h"
#include "command.h"
#include "gputrain/core/error.h"
#include "gputrain/core/process.h"

namespace gputrain::app {

namespace {

int hand_over_to_reader(cli::Arguments& /*arguments*/, const Environment& environment) {
  const Path program = core::own_executable().parent_path() / "gputrain-data";
  if (!std::filesystem::exists(program)) {
    throw InputError("only the launcher is installed, and it cannot read images",
                     "use an installation that has gputrain-train");
  }
  Command command = core::own_command();
  command.erase(command.begin());
  command[0] = program;
  core::exec_command(command, environment);
}

}  // namespace

Subcommand data_command() { return {data_usage(), hand_over_to_reader}; }

}  // namespace gputrain::app
