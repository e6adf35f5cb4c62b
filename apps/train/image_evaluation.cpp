#include "gputrain/core/log.h"
#include "gputrain/core/text.h"
#include "gputrain/data/test_images.h"
#include "gputrain/runs/evaluations.h"
#include "image_data_options.h"
#include "image_inference.h"
#include "image_test_set.h"
#include "image_thumbnails.h"

namespace gputrain::app {

namespace {

/// ImageNet's classes still fit, in a matrix of a million counts.
constexpr std::int64_t kMaxConfusionClasses = 1024;
/// What a terminal has room for.
constexpr std::size_t kMaxPrintedColumns = 20;
constexpr std::size_t kMaxPrintedRows = 100;
constexpr std::size_t kMaxListedClasses = 10;

std::string listed(const std::vector<std::string>& names) {
  const std::size_t shown = std::min(names.size(), kMaxListedClasses);
  return "'" + core::join({names.begin(), names.begin() + static_cast<std::ptrdiff_t>(shown)}, "', '") + "'" +
         (shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

/// Turns the data's labels into the model's outputs of the same names.
class ClassMap {
 public:
  ClassMap(const std::vector<std::string>& names, const std::vector<std::string>& known, const Path& weights,
           torch::Device device) {
    const std::vector<std::int64_t> outputs = data::match_classes(names, known);
    outputs_ = torch::tensor(outputs).to(device);
    std::vector<std::string> strangers;
    for (std::size_t label = 0; label < names.size(); ++label) {
      if (outputs[label] < 0) strangers.push_back(names[label]);
    }
    if (strangers.empty()) return;
    refusal_ = fmt::format("the data has classes that {} was not trained on: {}; it knows {}", weights.string(),
                           listed(strangers), listed(known));
    // An array's classes are all numbers up to its highest label, and need not have images.
    if (!std::ranges::all_of(strangers, [](const auto& name) { return core::parse_integer(name).has_value(); }))
      refuse();
  }

  torch::Tensor operator()(const torch::Tensor& labels) const {
    torch::Tensor outputs = outputs_.index_select(0, labels);
    if (!refusal_.empty() && outputs.min().item<std::int64_t>() < 0) refuse();
    return outputs;
  }

 private:
  [[noreturn]] void refuse() const {
    throw InputError(refusal_, "give the classes the names that they had in the training, or take the others out");
  }

  torch::Tensor outputs_;
  std::string refusal_;
};

/// Counts on the device, so that the host need not wait for each batch.
class Tally {
 public:
  Tally(std::int64_t classes, torch::Device device)
      : classes_(classes),
        samples_(torch::zeros({classes}, torch::device(device).dtype(torch::kInt64))),
        correct_(torch::zeros_like(samples_)),
        confusion_(samples_.new_zeros({classes <= kMaxConfusionClasses ? classes * classes : 0})) {}

  void add(const torch::Tensor& labels, const torch::Tensor& predicted) {
    const torch::Tensor ones = torch::ones_like(labels);
    samples_.index_add_(0, labels, ones);
    correct_.index_add_(0, labels, (labels == predicted).to(torch::kInt64));
    if (confusion_.numel() > 0) confusion_.index_add_(0, labels * classes_ + predicted, ones);
  }

  /// Adds up the counts of all ranks.
  void finish(Group& group, runs::Evaluation& result) const {
    const auto total = [&](const torch::Tensor& counts) {
      group.all_reduce(counts);
      const torch::Tensor host = counts.cpu();
      return std::vector(host.data_ptr<std::int64_t>(), host.data_ptr<std::int64_t>() + host.numel());
    };
    result.class_samples = total(samples_);
    result.class_correct = total(correct_);
    if (confusion_.numel() == 0) return;
    const std::vector<std::int64_t> cells = total(confusion_);
    for (auto row = cells.begin(); row != cells.end(); row += classes_)
      result.confusion.emplace_back(row, row + classes_);
  }

 private:
  std::int64_t classes_;
  torch::Tensor samples_, correct_, confusion_;
};

std::string class_table(const runs::Evaluation& result) {
  const bool with_matrix = result.classes.size() <= kMaxPrintedColumns;
  std::vector<std::size_t> labels;
  for (std::size_t label = 0; label < result.classes.size(); ++label) {
    if (result.class_samples[label] > 0) labels.push_back(label);
  }
  const auto accuracy = [&](std::size_t label) {
    return static_cast<double>(result.class_correct[label]) / static_cast<double>(result.class_samples[label]);
  };
  std::string title = with_matrix ? "each class, and what its images were taken for" : "each class";
  if (labels.size() > kMaxPrintedRows) {
    std::ranges::stable_sort(labels, {}, accuracy);
    labels.resize(kMaxPrintedRows);
    title = fmt::format("the {} hardest classes; --json gives all", kMaxPrintedRows);
  }
  std::vector<std::vector<std::string>> rows = {{"  class", "images", "accuracy"}};
  if (with_matrix) rows[0] = core::concatenated(rows[0], result.classes);
  for (const std::size_t label : labels) {
    rows.push_back({"  " + result.classes[label], std::to_string(result.class_samples[label]),
                    fmt::format("{:.4f}", accuracy(label))});
    if (!with_matrix) continue;
    for (const std::int64_t count : result.confusion[label]) rows.back().push_back(std::to_string(count));
  }
  return std::string(core::trim(title + ":\n" + core::format_table(rows)));
}

/// For the report of the run that the weights are from, and of this command's own run if it has one.
void keep_result(runs::Evaluation result, const ImageWeights& weights, const TrainerOptions& options) {
  std::set<Path> folders;
  if (weights.run()) folders.insert(weights.run()->path());
  const Path own = options.run_dir.empty() ? Path(Environment::current().text("GPUTRAIN_RUN_DIR")) : options.run_dir;
  if (std::error_code absent; !own.empty() && std::filesystem::exists(own / "run.json", absent))
    folders.insert(core::absolute_path(own));
  for (const Path& folder : folders) {
    const Path file = core::absolute_path(weights.file());
    result.weights = weights.run() && weights.run()->path() == folder ? file.lexically_relative(folder) : file;
    try {
      runs::save_evaluation(runs::RunDirectory(folder), result);
    } catch (const Error& error) {
      core::log_warning(fmt::format("`gputrain report` will not show this result: {}", error.what()),
                        "evaluate under `gputrain run`, which gives the result a run of its own");
    }
  }
}

}  // namespace

Loss summed_loss(const torch::Tensor& logits, const torch::Tensor& labels, double label_smoothing) {
  namespace functional = torch::nn::functional;
  const auto settings = functional::CrossEntropyFuncOptions().reduction(torch::kSum).label_smoothing(label_smoothing);
  return {functional::cross_entropy(logits, labels, settings), static_cast<double>(labels.size(0))};
}

std::map<std::string, Loss> classifier_metrics(const torch::Tensor& logits, const torch::Tensor& labels) {
  return {{"loss", summed_loss(logits, labels)},
          {"accuracy", {(logits.argmax(1) == labels).sum(), static_cast<double>(labels.size(0))}}};
}

void evaluate(Group& group, const cli::Arguments& arguments, const ImageWeights& weights,
              const TrainerOptions& options) {
  const Notices notices{group.rank() == 0};
  ImageSetup setup = weights.setup(arguments, false);
  const TestSet test = open_test_set(arguments, weights, setup.images, notices);
  if (group.rank() == 0) report_data(test.data);
  setup.images.channels = test.data.channels;
  setup.images.size = test.data.height;
  setup.images.width = test.data.width;
  runs::Evaluation result{.classes = weights.names_classes() ? weights.description()->classes : test.data.classes};
  const ClassMap to_outputs(test.data.classes, result.classes, weights.file(), group.device());
  const auto network = weights.load_to_use(setup, result.classes);

  Tally tally(std::ssize(result.classes), group.device());
  ThumbnailSearch held_out(test.may_be_training_data ? weights.description()->split.thumbnails : Thumbnails(),
                           setup.images.normalize, group.device());
  Trainer trainer(
      group, network, [&](const Batch& batch) { return summed_loss(network->forward(batch[0]), batch[1]); }, options);
  trainer.set_metrics([&](const Batch& batch) {
    const torch::Tensor labels = to_outputs(batch[1]), logits = network->forward(batch[0]);
    tally.add(labels, logits.argmax(1));
    held_out.look_at(batch[0]);
    return classifier_metrics(logits, labels);
  });
  Trainer::Metrics metrics = trainer.evaluate(test.data.validation);
  tally.finish(group, result);
  if (held_out.matches().numel() > 0) group.all_reduce(held_out.matches());
  if (group.rank() != 0) return;

  result.accuracy = metrics["accuracy"];
  result.loss = metrics["loss"];
  result.samples = std::llround(metrics["samples"]);
  if (!arguments.flag("json")) notices.note(class_table(result));
  if (held_out.found_most()) {
    notices.warn(
        "this data has images that the run held out, so it is probably the run's own data, with the images "
        "that it trained on; the accuracy is then too high",
        "give the data exactly as the run had it, without --hold-out 1, or give a test set");
  }
  fmt::print("{}\n", arguments.flag("json") ? formats::to_text(runs::to_json(result))
                                            : fmt::format("val_accuracy {:.4f}  val_loss {:.4f}  val_samples {}",
                                                          result.accuracy, result.loss, result.samples));
  const Path data = arguments.text(test.data.split == "val-data" || !arguments.has("data") ? "val-data" : "data");
  result.data = std::filesystem::exists(data) ? core::absolute_path(data) : data;
  result.date = core::format_date(core::wall_time());
  keep_result(result, weights, options);
}

}  // namespace gputrain::app
