#include "gputrain/runs/launch_record.h"

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/runs/provenance.h"

namespace gputrain::runs {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(LaunchRecord, command, options, run_dir, snapshot, secrets)

Json launch_json(LaunchRecord record, const Command& program, const Environment& environment) {
  const std::string text = core::join(core::concatenated(record.options, program), " ");
  for (const auto& [name, value] : environment.variables()) {
    if (is_secret(name, value) && text.find(value) != std::string::npos) record.secrets.push_back(name);
  }
  record.options = command_without_secrets(record.options, environment);
  Json object = record;
  object["format_version"] = LaunchRecord::kFormatVersion;
  return object;
}

std::optional<LaunchRecord> read_launch(const RunDirectory& run) {
  const Json object = formats::object_field(run.description(), "launch");
  if (object.empty()) return std::nullopt;
  if (formats::count_field(object, "format_version") > LaunchRecord::kFormatVersion)
    throw InputError(run.path().string() + " was started by a later gputrain", "load that release, or a newer one");
  return object.get<LaunchRecord>();
}

}  // namespace gputrain::runs
