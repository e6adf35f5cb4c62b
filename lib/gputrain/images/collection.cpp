#include "gputrain/images/collection.h"

#include <fmt/format.h>

#include "gputrain/core/text.h"
#include "gputrain/images/formats.h"
#include "gputrain/images/labelling.h"
#include "gputrain/images/names.h"
#include "gputrain/images/pixel_check.h"
#include "gputrain/images/strays.h"
#include "gputrain/images/subset.h"

namespace gputrain::images {

namespace {

void keep_for_test(Collection& collection) {
  if (!collection.validation) {
    collection.validation = collection.train;
    collection.notes.validation = collection.notes.train;
  }
  collection.train = nullptr;
}

void take_val_data(Collection& collection, const Reading& reading) {
  Reading own{.labels = reading.val_labels,
              .skip_corrupt = reading.skip_corrupt,
              .is_test_set = true,
              .known_classes = collection.classes,
              .labels_option = "--val-labels"};
  const auto open = [&] {
    try {
      return open_format(reading.val_data, own);
    } catch (const InputError&) {
      // The choices that were made for the training data may be needed here too.
      if (reading.layout.empty() && reading.file_column.empty()) throw;
      own.layout = reading.layout;
      own.file_column = reading.file_column;
      return open_format(reading.val_data, own);
    }
  };
  if (collection.has_table || !reading.val_labels.empty()) own.label_column = reading.label_column;
  Collection other = open();
  keep_for_test(other);
  std::vector<std::int64_t> labels = match_names(other.classes, collection.classes);
  const std::vector<std::int64_t> counts = class_counts(other.validation.get(), other.classes.size());
  for (std::size_t label = 0; label < labels.size(); ++label) {
    if (labels[label] < 0 && counts[label] > 0)
      throw unknown_class(other.classes[label], reading.val_data, collection.classes);
  }
  collection.validation = relabelled(other.validation, std::move(labels));
  collection.validation_is_array = other.validation_is_array;
  collection.notes.validation = fmt::format("{} ({}{})", shown(reading.val_data.string()), other.format,
                                            other.notes.validation.empty() ? "" : ", " + other.notes.validation);
  for (const std::string& text : other.notes.passed_over)
    collection.notes.passed_over.push_back("in --val-data, " + text);
  std::ranges::copy(other.notes.warnings, std::back_inserter(collection.notes.warnings));
}

void warn_of_untrained_classes(Collection& collection) {
  const auto trained = class_counts(collection.train.get(), collection.classes.size());
  std::vector<std::string> names;
  for (std::size_t label = 0; label < trained.size(); ++label) {
    if (trained[label] == 0) names.push_back(collection.classes[label]);
  }
  if (names.empty()) return;
  collection.notes.warn(
      fmt::format("no training image has the {} {}", names.size() == 1 ? "class" : "classes", listed(names)),
      "the model still has an output for each; numbered classes count from 0");
}

}  // namespace

std::vector<std::int64_t> class_counts(const ImageSource* source, std::size_t classes) {
  std::vector<std::int64_t> counts(classes);
  for (std::int64_t index = 0; source != nullptr && index < source->size(); ++index) ++counts[source->label(index)];
  return counts;
}

Collection open_collection(const Path& path, const Reading& reading) {
  const bool has_val_data = !reading.val_data.empty() && reading.val_data != "none";
  if (reading.hold_out >= 1 && !reading.is_test_set)
    throw InputError("--hold-out 1 leaves no training images", "give less than 1");
  if (!reading.labels.empty() && !reading.layout.empty()) {
    throw InputError("--labels and --layout both say where the classes are", "give one of them");
  }
  if (has_val_data && core::absolute_path(path) == core::absolute_path(reading.val_data)) {
    throw InputError("--val-data is the training data itself",
                     "leave it out to hold some images out, or give --val-labels");
  }
  Reading own = reading;
  if (has_val_data) own.val_labels.clear();
  Collection collection = open_format(path, own);
  if (!reading.val_data.empty() && collection.validation) {
    collection.notes.passed_over.push_back(
        fmt::format("its own {}", core::counted(collection.validation->size(), "validation image")));
    collection.validation = nullptr;
  }
  if (has_val_data) take_val_data(collection, reading);
  collection.split = has_val_data ? "val-data" : collection.validation ? "own" : "none";
  if (reading.is_test_set) keep_for_test(collection);
  if (collection.train && reading.checks_pixels) check_pixels(*collection.train, "training images", collection.notes);
  if (collection.validation && reading.checks_pixels) {
    check_pixels(*collection.validation, collection.train ? "validation images" : "images", collection.notes);
  }
  if (collection.train && collection.validation)
    warn_of_copies(*collection.train, *collection.validation, collection.notes);
  if (!collection.validation && reading.hold_out > 0) {
    hold_out(collection, reading.hold_out, reading.seed);
    collection.split = "hold-out";
    collection.notes.validation =
        fmt::format("a hold-out of {:g}% of each class, with the seed {}", 100 * reading.hold_out, reading.seed);
  }
  if (collection.train) warn_of_untrained_classes(collection);
  return collection;
}

std::string headline(const Collection& collection) {
  const std::int64_t validation = collection.validation ? collection.validation->size() : 0;
  if (!collection.train)
    return fmt::format("{}, {} to evaluate", collection.format, core::counted(validation, "image"));
  return fmt::format("{}, {} training and {} {}validation images", collection.format, collection.train->size(),
                     validation, collection.split == "hold-out" ? "held-out " : "");
}

std::string summary(const Collection& collection, std::size_t most_classes) {
  const Notes& notes = collection.notes;
  std::vector<std::string> lines;
  if (!notes.layout.empty()) lines.push_back("layout: " + notes.layout);
  if (collection.train && !notes.train.empty()) lines.push_back("training: " + notes.train);
  if (collection.validation && !notes.validation.empty())
    lines.push_back((collection.train ? "validation: " : "images: ") + notes.validation);
  const std::size_t count = collection.classes.size();
  const auto train = class_counts(collection.train.get(), count);
  const auto validation = class_counts(collection.validation.get(), count);
  const bool has_both = collection.train && collection.validation;
  const auto& first = collection.train ? train : validation;
  std::vector<std::string> classes;
  classes.reserve(std::min(count, most_classes));
  for (std::size_t label = 0; label < std::min(count, most_classes); ++label) {
    classes.push_back(fmt::format("{} ({}{})", shown(collection.classes[label]), first[label],
                                  has_both ? fmt::format("+{}", validation[label]) : ""));
  }
  if (count > most_classes) {
    const auto [fewest, most] = std::ranges::minmax(first);
    classes.push_back(fmt::format("and {} more; a class has from {} to {} images, and `gputrain data` lists them all",
                                  count - most_classes, fewest, most));
  }
  if (most_classes > 0) {
    lines.push_back(fmt::format("{} {}{}: {}", count, count == 1 ? "class" : "classes",
                                has_both ? " (training+validation)" : "", core::join(classes, ", ")));
  }
  for (const std::string& text : notes.passed_over) lines.push_back("passed over: " + text);
  return core::join(lines, "\n");
}

}  // namespace gputrain::images
