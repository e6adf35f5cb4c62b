#pragma once

#include "gputrain/core/environment.h"
#include "gputrain/core/process.h"
#include "gputrain/formats/json.h"

namespace gputrain::runs {

/// The keys of run.json that say how a run was started: command (without secrets), directory and git commit.
Json provenance(const Command& command, const Environment& environment);

/// Whether a variable is named like a secret: TOKEN, KEY, PASSWORD and so on.
bool is_secret_name(const std::string& name);
/// The same, unless its value is a path or is very short.
bool is_secret(const std::string& name, const std::string& value);

/// `text` with ${NAME} in place of the value of each secret.
std::string without_secrets(std::string text, const Environment& environment);
Command command_without_secrets(Command command, const Environment& environment);

}  // namespace gputrain::runs
