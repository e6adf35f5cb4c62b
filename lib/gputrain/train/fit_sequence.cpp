#include "gputrain/train/fit_sequence.h"

#include <ranges>
#include <set>

#include "gputrain/core/error.h"
#include "gputrain/core/log.h"
#include "gputrain/models/tensor_file.h"
#include "gputrain/runs/fits.h"
#include "gputrain/train/run_logger.h"
#include "gputrain/train/shards/parameter_share.h"

namespace gputrain::train {

namespace {

std::string id_of_run(const Path& run) { return formats::text_field(runs::RunDirectory(run).description(), "id"); }

std::string checksum_of_weights(const runs::RunDirectory& fit) {
  const auto saved = runs::list_checkpoints(fit);
  const auto manifest = saved.empty() ? std::nullopt : runs::read_manifest(saved.back());
  return manifest ? manifest->at("files").at("model.safetensors").at("xxh128").get<std::string>() : "";
}

bool has_weights_of(const torch::nn::Module& model, const Path& file) {
  const models::Tensors now = models::state_of(model);
  return std::ranges::all_of(models::read_tensors(file).tensors, [&](const auto& saved) {
    const auto found = now.find(saved.first);
    if (found == now.end()) return false;
    const ParameterShare* share = ParameterShare::of(found->second);
    return share != nullptr ? share->matches(saved.second)
                            : found->second.to(saved.second.options()).equal(saved.second);
  });
}

}  // namespace

FitSequence& FitSequence::of_process() {
  static FitSequence sequence;
  return sequence;
}

std::string FitSequence::Entry::name() const { return place.folder.empty() ? runs::kTopFit : place.folder; }

bool FitSequence::Entry::shares_weights_with(const Setup& setup) const {
  std::set<const c10::TensorImpl*> theirs;
  for (const torch::Tensor& parameter : setup.model->parameters()) theirs.insert(parameter.unsafeGetTensorImpl());
  return std::ranges::any_of(weights, [&](const auto& weight) { return theirs.contains(weight.lock().get()); });
}

// A second call may mean "go on with the same fit", as a second start of the program would. That needs the same
// settings, something left to train, and a sign that it is the same model.
bool FitSequence::Entry::is_continued_by(const Call& call) const {
  const TrainerOptions& options = call.setup.options;
  bool accepts_change = false;
  for (const auto& [setting, value] : call.settings.items()) {
    if (!settings.contains(setting) || settings[setting] == value) continue;
    if (std::ranges::count(options.accept_change, setting) == 0) return false;
    accepts_change = true;
  }
  const bool is_longer = call.steps > steps || (epochs > 0 && options.epochs > epochs);
  if (end.finished && (!is_longer || end.finished_early)) {
    return trainer == call.setup.id && !accepts_change &&
           has_weights_of(*call.setup.model, runs::RunDirectory(place.run).fit(place.folder).final_weights());
  }
  if (shares_weights_with(call.setup) || is_named) return true;
  if (end.halt || (!accepts_change && options.run_dir.empty())) return false;
  core::log_warning(fmt::format("this Trainer has a new model, but goes on from the checkpoint of fit {}", name()),
                    "to train it separately, set TrainerOptions::fit_name");
  return true;
}

FitPlace FitSequence::new_place(const Call& call, const Path& run, const std::vector<const Entry*>& earlier) {
  FitPlace place{.run = run, .folder = call.setup.options.fit_name, .number = std::ssize(earlier) + 1};
  const auto is_taken = [&](const std::string& name) { return std::ranges::count(earlier, name, &Entry::name) > 0; };
  if (is_taken(place.folder))
    throw InputError("the program has made a fit named '" + place.folder + "' already", "give each its own fit_name");
  if (place.folder.empty()) {
    int count = 1;
    while (is_taken(std::to_string(count))) ++count;
    if (count > 1) place.folder = std::to_string(count);
  }
  for (const Entry* entry : earlier) {
    if (!entry->shares_weights_with(call.setup)) continue;
    place.earlier_fit = fmt::format("{} at step {}, with weights {:.8}", entry->name(), entry->end.step,
                                    checksum_of_weights(runs::RunDirectory(run).fit(entry->place.folder)));
  }
  if (!earlier.empty()) place.halt = earlier.back()->end.halt;
  return place;
}

FitPlace FitSequence::place(const Call& call, const Environment& environment) {
  const TrainerOptions& options = call.setup.options;
  const bool is_fresh = !has_run_directory(options, environment);
  if (is_fresh && fresh_run_.empty()) fresh_run_ = core::absolute_path(choose_run_directory(options, environment));
  const Path run = is_fresh ? fresh_run_ : core::absolute_path(choose_run_directory(options, environment));

  const std::string id = id_of_run(run);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.place.run == run && entry.run_id != id; });
  std::vector<const Entry*> earlier;
  for (const Entry& entry : entries_) {
    if (entry.place.run == run) earlier.push_back(&entry);
  }
  for (const Entry* entry : std::views::reverse(earlier)) {
    const bool may_be_same =
        !options.fit_name.empty()
            ? entry->place.folder == options.fit_name
            : !is_fresh && !entry->is_named && (entry == earlier.back() || entry->trainer == call.setup.id);
    if (may_be_same && entry->is_continued_by(call)) return entry->place;
  }
  FitPlace fresh = new_place(call, run, earlier);
  // A trial ends in the first fit, and looks for its results at the top.
  if (earlier.empty() && environment.has("GPUTRAIN_TRIAL")) fresh.folder.clear();
  return fresh;
}

void FitSequence::record(const Call& call, const FitPlace& place, const End& end) {
  std::erase_if(entries_,
                [&](const Entry& entry) { return entry.place.run == place.run && entry.place.folder == place.folder; });
  Entry entry{.place = place,
              .run_id = id_of_run(place.run),
              .trainer = call.setup.id,
              .is_named = !call.setup.options.fit_name.empty(),
              .settings = call.settings,
              .steps = call.steps,
              .epochs = call.setup.options.epochs,
              .end = end};
  entry.settings.erase("earlier-fit");
  for (const torch::Tensor& parameter : call.setup.model->parameters())
    entry.weights.emplace_back(parameter.getIntrusivePtr());
  entries_.push_back(std::move(entry));
}

}  // namespace gputrain::train
