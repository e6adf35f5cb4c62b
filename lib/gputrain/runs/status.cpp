#include "gputrain/runs/status.h"

#include "gputrain/core/text.h"

namespace gputrain::runs {

NLOHMANN_JSON_SERIALIZE_ENUM(State, {{State::unknown, "unknown"},
                                     {State::queued, "queued"},
                                     {State::running, "running"},
                                     {State::stalled, "stalled"},
                                     {State::finished, "finished"},
                                     {State::stopped, "stopped"},
                                     {State::failed, "failed"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Status::Failure, reason, permanent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Status::Mirror, destination, step, upload_seconds, error)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Status, state, reason, updated, step, total_steps, step_seconds,
                                                world_size, backend, host, pid, resumable, trainer, job_id,
                                                job_restarts, submitted_as, attempt, exit_code, failure, saved_to_stop,
                                                checkpoint_step, checkpoint_time, checkpoint_bytes, save_seconds,
                                                mirror, trial, fit)

namespace {

Json without_defaults(Json object, const Json& defaults, std::initializer_list<std::string> always) {
  for (const auto& [key, value] : defaults.items()) {
    if (object[key] == value && std::ranges::count(always, key) == 0) object.erase(key);
  }
  return object;
}

}  // namespace

std::string name_of(State state) { return Json(state); }

bool has_ended(State state) { return state != State::queued && state != State::running && state != State::stalled; }

// The answer of sbatch names its job, so it does not apply to a later job of the same run.
std::string Status::cluster() const {
  const auto answer = core::split(submitted_as, ';');
  return answer.size() == 2 && answer[0] == job_id.substr(0, job_id.find('_')) ? answer[1] : "";
}

void Status::set_job(const std::string& id, const std::string& element, const std::string& cluster) {
  job_id = id + element;
  submitted_as = cluster.empty() ? "" : id + ";" + cluster;
}

Status status_from(Json object) {
  std::erase_if(object.get_ref<Json::object_t&>(), [](const auto& item) { return item.second.is_null(); });
  try {
    Status status = object;
    status.exists = !object.empty();
    const Json known = status;
    for (const auto& item : known.items()) object.erase(item.key());
    status.unknown_keys = std::move(object);
    return status;
  } catch (const Json::type_error&) {
    return {};
  }
}

Json json_of(const Status& status) {
  Json object = without_defaults(status, Status{}, {"state", "reason", "step", "world_size", "backend", "resumable"});
  if (status.has_mirror()) object["mirror"] = without_defaults(status.mirror, Status::Mirror{}, {"step"});
  object.update(status.unknown_keys);
  return object;
}

}  // namespace gputrain::runs
