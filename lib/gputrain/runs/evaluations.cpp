#include "gputrain/runs/evaluations.h"

#include <algorithm>
#include <cmath>
#include <fmt/format.h>

#include "gputrain/core/log.h"
#include "gputrain/formats/checksum.h"

namespace gputrain::runs {

namespace {

Path evaluations_of(const RunDirectory& run) { return run.path() / "evaluations"; }

Evaluation evaluation_from(const Json& stored) {
  if (stored.at("format_version") > Evaluation::kFormatVersion) throw std::runtime_error("a later gputrain wrote it");
  Evaluation evaluation{.weights = stored.at("weights"),
                        .data = stored.at("data"),
                        .date = stored.at("date"),
                        .accuracy = stored.at("val_accuracy"),
                        .loss = formats::field(stored, "val_loss", std::nan("")),
                        .samples = stored.at("val_samples"),
                        .classes = stored.at("classes"),
                        .class_samples = stored.at("class_samples"),
                        .class_correct = stored.at("class_correct")};
  if (!stored.at("confusion_matrix").is_null()) stored["confusion_matrix"].get_to(evaluation.confusion);
  const auto is_whole = [&](const auto& list) { return list.size() == evaluation.classes.size(); };
  if (!is_whole(evaluation.class_samples) || !is_whole(evaluation.class_correct) ||
      !std::ranges::all_of(evaluation.confusion, is_whole) ||
      !(evaluation.confusion.empty() || is_whole(evaluation.confusion))) {
    throw std::runtime_error("its lists differ in length");
  }
  return evaluation;
}

}  // namespace

Json to_json(const Evaluation& evaluation) {
  Json accuracies = Json::array();
  for (std::size_t label = 0; label < evaluation.classes.size(); ++label) {
    const auto samples = static_cast<double>(evaluation.class_samples[label]);
    accuracies.push_back(samples > 0 ? Json(static_cast<double>(evaluation.class_correct[label]) / samples) : Json());
  }
  return {{"val_accuracy", evaluation.accuracy},
          {"val_loss", evaluation.loss},
          {"val_samples", evaluation.samples},
          {"classes", evaluation.classes},
          {"class_samples", evaluation.class_samples},
          {"class_correct", evaluation.class_correct},
          {"class_accuracy", accuracies},
          {"confusion_matrix", evaluation.confusion.empty() ? Json() : Json(evaluation.confusion)}};
}

void save_evaluation(const RunDirectory& run, const Evaluation& evaluation) {
  Json stored = to_json(evaluation);
  stored.update({{"format_version", Evaluation::kFormatVersion},
                 {"weights", evaluation.weights},
                 {"data", evaluation.data},
                 {"date", evaluation.date}});
  const std::string name = formats::checksum_of(evaluation.weights + "\n" + evaluation.data).substr(0, 12);
  core::make_directories(evaluations_of(run));
  core::replace_file(evaluations_of(run) / (name + ".json"), formats::to_text(stored) + "\n");
}

std::vector<Evaluation> read_evaluations(const RunDirectory& run) {
  std::vector<Evaluation> found;
  std::error_code absent;
  for (const Path& file : std::filesystem::directory_iterator(evaluations_of(run), absent)) {
    if (file.extension() != ".json" || file.filename().string().starts_with('.')) continue;
    try {
      found.push_back(evaluation_from(formats::parse_object(core::read_file(file), "it")));
    } catch (const std::exception& error) {
      core::log_warning(fmt::format("{} is left out: {:.200}", file.string(), error.what()), "run --evaluate again");
    }
  }
  std::ranges::sort(found, std::greater(),
                    [](const Evaluation& one) { return std::tie(one.date, one.data, one.weights); });
  return found;
}

}  // namespace gputrain::runs
