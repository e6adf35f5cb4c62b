#include "gputrain/images/labelling.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/text.h"
#include "gputrain/images/strays.h"
#include "gputrain/images/table_splits.h"

namespace gputrain::images {

namespace {

/// More text files than this in one folder are one for each image, and no tables.
constexpr std::size_t kMostTables = 32;

/// Those nearest to the data's own folder come first.
std::vector<Path> table_files(const datasets::ImageList& list) {
  std::map<std::pair<std::ptrdiff_t, std::string_view>, std::vector<std::string_view>> by_depth;
  for (const std::string& name : list.others) {
    if (datasets::is_table_name(name)) by_depth[{std::ranges::count(name, '/'), folder_name(name)}].push_back(name);
  }
  std::vector<Path> files;
  for (auto& [folder, names] : by_depth) {
    if (names.size() > kMostTables) std::erase_if(names, [](std::string_view name) { return name.ends_with(".txt"); });
    for (const std::string_view name : names) {
      const bool is_output = mentions(base_name(name), {"submission", "pred", "result"});
      if (!is_output && files.size() < kMostTables && std::filesystem::is_regular_file(list.root / name))
        files.push_back(list.root / name);
    }
  }
  return files;
}

std::vector<std::string> class_names(const NamedSplit& split) {
  std::vector<std::string> names;
  names.reserve(split.classes.size());
  for (const auto& entry : split.classes) names.push_back(entry.first);
  return names;
}

/// Warns of classes that may only be slips of the pen.
void warn_of_slips(const std::vector<std::string>& classes, bool by_table, Notes& notes) {
  std::map<std::string, std::string> spellings;
  std::vector<std::string> words;
  for (const std::string& name : classes) {
    if (!whole_number(name)) words.push_back(name);
    std::string key = core::replace_all(core::lower_case(name_key(name)), "_", " ");
    key.erase(key.find_last_not_of(".,;") + 1);
    const auto [other, is_new] = spellings.emplace(key, name);
    if (is_new || key.size() < 2) continue;
    return notes.warn(fmt::format("the classes '{}' and '{}' differ only in their capitals or marks",
                                  shown(other->second), shown(name)),
                      "spell them alike if they are one class");
  }
  if (by_table && !words.empty() && 2 * words.size() < classes.size()) {
    notes.warn(fmt::format("most labels are numbers, but there is also a class for {}", listed(words)),
               "correct those rows if that is no class");
  }
}

class Labeller {
 public:
  Labeller(const datasets::ImageList& list, const Reading& reading)
      : list_(list),
        reading_(reading),
        folders_(reading.layout.empty() ? find_layout(list, reading) : apply_layout(list, reading.layout)) {}

  Labelling label() {
    if (!reading_.labels.empty()) {
      use_given_table();
    } else if (has_class_folders()) {
      use_folders();
    } else {
      use_found_tables();
    }
    if (!reading_.val_labels.empty()) use_validation_table();
    if (reading_.val_data == "none") validation_ = {};
    number_classes();
    note_passed_over(list_, by_table_ ? "-" : train_.origin, result_);
    return std::move(result_);
  }

 private:
  bool has_class_folders() const { return !folders_.doubt && !folders_.train.classes.empty(); }

  const ImageFinder& finder() { return finder_ ? *finder_ : finder_.emplace(list_); }

  /// A table that cannot be read matters only if no labels are found, so its error waits in `table_error_`.
  std::vector<LabelTable> found_tables() {
    std::vector<LabelTable> tables;
    for (const Path& file : table_files(list_)) {
      if (!reading_.val_labels.empty() && core::absolute_path(file) == core::absolute_path(reading_.val_labels))
        continue;
      try {
        if (auto table = open_table(file, finder(), reading_)) tables.push_back(std::move(*table));
      } catch (const InputError& error) {
        const bool may_label =
            file.extension() != ".txt" || mentions(file.stem().string(), {"label", "train", "val", "annot"});
        if (may_label && !table_error_) table_error_ = error;
      }
    }
    std::ranges::stable_sort(tables, {}, [](const LabelTable& table) {
      return table.role == Role::none ? 1.5 : static_cast<double>(table.role);
    });
    return tables;
  }

  LabelTable given_table(const Path& path) {
    if (!std::filesystem::is_regular_file(path)) throw InputError(path.string() + " is no file", "check the path");
    if (auto table = open_table(path, finder(), reading_)) return std::move(*table);
    throw InputError(fmt::format("no column of {} names the images in {}", path.string(), list_.root.string()),
                     fmt::format("give a CSV or TSV file with labels and file names, such as {}",
                                 shown(base_name(list_.images[0].name))));
  }

  static InputError without_labels(const LabelTable& table) {
    return {table.path.string() + " names images, but no column of it holds classes",
            "add a column of labels, or name it with --label-column"};
  }

  void take(const TableSplits& tables) {
    tables.report(result_.notes);
    std::ranges::copy(tables.tables(), std::back_inserter(result_.tables));
  }

  static NamedSplit validation_of(const TableSplits& tables) {
    NamedSplit split = tables.split(Role::val);
    return split.classes.empty() ? tables.split(Role::test) : split;
  }

  void take_folders() {
    train_ = folders_.train;
    validation_ = folders_.validation;
    result_.notes.layout = shown(folders_.pattern);
  }

  void use_folders() {
    take_folders();
    if (!folders_.inner_pattern.empty()) {
      result_.notes.warn("each class folder holds only other folders, whose names are not used",
                         fmt::format("give --layout {} if those are the classes, or --layout {} if they are not",
                                     core::shell_quote(folders_.inner_pattern), core::shell_quote(folders_.pattern)));
    }
    const std::vector<LabelTable> tables =
        reading_.layout.empty() || validation_.classes.empty() ? found_tables() : std::vector<LabelTable>();
    for (const LabelTable& table : tables) {
      if (reading_.layout.empty()) compare_with_folders(table, folders_, finder(), reading_, result_.notes);
    }
    if (!reading_.label_column.empty() && tables.empty() && reading_.val_labels.empty() && reading_.val_data.empty()) {
      throw InputError("--label-column is given, but no table was found in " + list_.root.string(),
                       "name it with " + reading_.labels_option);
    }
    if (validation_.classes.empty() && reading_.val_labels.empty() && reading_.val_data.empty())
      label_flat_validation(tables);
    if (table_error_)
      result_.notes.warn(fmt::format("a table is not used: {}", table_error_->what()), table_error_->remedy());
    if (!folders_.unlabelled_split.empty() && validation_.origin.empty() && reading_.val_labels.empty() &&
        reading_.val_data.empty()) {
      result_.notes.warn(fmt::format("the images in {} are not used for validation, as no labels were found for them",
                                     (list_.root / folders_.unlabelled_split).string()),
                         "put them in class folders, or give --val-labels with a table of file names and labels");
    }
  }

  /// The training images are in class folders, and a table labels the others, as in ImageNet.
  void label_flat_validation(const std::vector<LabelTable>& found) {
    const std::vector<std::string> classes = class_names(train_);
    for (const LabelTable& table : found) {
      const auto is_elsewhere = [&](const Row& row) {
        const auto images = finder().find(row.cell(table.file_column), folder_name(table.name), table.role);
        return !images.empty() && !list_.images[images[0]].name.starts_with(train_.origin) &&
               finder().role_of(images[0]) > Role::train;
      };
      if (table.role == Role::train || std::ranges::none_of(table.rows, is_elsewhere)) continue;
      try {
        TableSplits tables(finder(), reading_, classes);
        if (!tables.add(table)) continue;
        NamedSplit split = validation_of(tables);
        // One label for all is what a contest's test table holds.
        if (split.classes.empty() || (split.classes.size() == 1 && tables.split(Role::val).classes.empty())) continue;
        for (const std::string& name : class_names(split)) {
          if (match_names({name}, classes)[0] < 0) throw unknown_class(name, table.path, classes);
        }
        validation_ = std::move(split);
        take(tables);
        table_error_.reset();
        return;
      } catch (const InputError& error) {
        table_error_ = error;
      }
    }
  }

  void take_tables(const TableSplits& tables) {
    train_ = tables.split(Role::train);
    validation_ = validation_of(tables);
    by_table_ = true;
    if (train_.classes.empty() && has_class_folders() && !reading_.is_test_set) {
      train_ = folders_.train;
      result_.notes.layout = shown(folders_.pattern);
      by_table_ = false;
    }
    if (train_.classes.empty()) std::swap(train_, validation_);
    take(tables);
  }

  void use_given_table() {
    const LabelTable table = given_table(reading_.labels);
    const bool is_validation = table.role > Role::train && has_class_folders() && !reading_.is_test_set;
    TableSplits tables(finder(), reading_, is_validation ? class_names(folders_.train) : reading_.known_classes);
    if (!tables.add(table)) throw without_labels(table);
    take_tables(tables);
  }

  void use_found_tables() {
    const std::vector<LabelTable> found = found_tables();
    if (!found.empty()) {
      TableSplits tables(finder(), reading_, reading_.known_classes);
      for (const LabelTable& table : found) {
        // Beside a table of labels, one that gives no plain labels holds other facts, such as boxes or ages.
        if (!tables.tables().empty() && table.role != Role::val &&
            !std::ranges::any_of(table.header.cells, is_label_heading) && table.header.cells != first_header_) {
          continue;
        }
        if (tables.add(table) && tables.tables().size() == 1) first_header_ = table.header.cells;
      }
      if (!tables.split(Role::train).classes.empty() || (reading_.is_test_set && !tables.tables().empty())) {
        if (table_error_)
          result_.notes.warn(fmt::format("a table is not used: {}", table_error_->what()), table_error_->remedy());
        return take_tables(tables);
      }
    }
    if (table_error_) throw InputError(*table_error_);
    const NoLabels missing = missing_labels(list_, reading_);
    if (!folders_.doubt) throw NoLabels(missing);
    const std::string_view text = missing.what();
    const std::size_t hint = text.find('\n');
    throw InputError(folders_.doubt->what() + std::string(hint == std::string_view::npos ? "" : text.substr(hint)),
                     folders_.doubt->remedy());
  }

  void use_validation_table() {
    LabelTable table = given_table(reading_.val_labels);
    table.role = std::max(table.role, Role::val);
    TableSplits tables(finder(), reading_, class_names(train_));
    if (!tables.add(table)) throw without_labels(table);
    validation_ = validation_of(tables);
    if (validation_.classes.empty()) validation_ = tables.split(Role::train);
    take(tables);
    std::vector<bool> validates(list_.images.size());
    for (const auto& entry : validation_.classes) {
      for (const std::int64_t image : entry.second) validates[image] = true;
    }
    for (auto& entry : train_.classes)
      std::erase_if(entry.second, [&](std::int64_t image) { return validates[image]; });
    std::erase_if(train_.classes, [](const auto& entry) { return entry.second.empty(); });
  }

  std::vector<std::string> all_classes() {
    std::vector<std::string> names;
    if (list_.numbered) {
      for (const std::string& name : core::concatenated(class_names(train_), class_names(validation_))) {
        const std::int64_t label = std::min(core::parse_integer(name).value_or(0), datasets::kMaxClasses - 1);
        while (std::ssize(names) <= label) names.push_back(std::to_string(names.size()));
      }
      return names;
    }
    const std::vector<std::string> found = class_names(train_);
    if (by_table_ &&
        std::ranges::all_of(found, [](const std::string& name) { return whole_number(name).has_value(); })) {
      std::set<std::int64_t> numbers;
      for (const std::string& name : found) numbers.insert(*whole_number(name));
      for (const std::int64_t number : numbers) names.push_back(std::to_string(number));
      return names;
    }
    std::set<std::string> keys;
    for (const std::string& name : found) {
      if (keys.insert(name_key(name)).second) names.push_back(name);
    }
    warn_of_slips(names, by_table_, result_.notes);
    if (names.size() < found.size()) result_.notes.layout += "; folders whose names look the same are one class";
    return names;
  }

  void number_classes() {
    result_.classes = all_classes();
    warn_of_unlikely_classes(result_.classes, result_.notes);
    const std::int64_t count = std::ssize(result_.classes);
    if (count > datasets::kMaxClasses || (count < 2 && !list_.numbered && !reading_.is_test_set) ||
        train_.classes.empty()) {
      throw InputError(fmt::format("the training images in {} have {} {}: {}", list_.root.string(), count,
                                   count == 1 ? "class" : "classes", listed(result_.classes)),
                       fmt::format("training needs from 2 to {} classes", datasets::kMaxClasses));
    }
    for (const auto& [split, images] : {std::pair(&train_, &result_.train), {&validation_, &result_.validation}}) {
      const std::vector<std::int64_t> labels = match_names(class_names(*split), result_.classes);
      auto label = labels.begin();
      for (const auto& [name, members] : split->classes) {
        if (*label < 0) throw unknown_class(name, list_.root, result_.classes);
        for (const std::int64_t index : members) images->push_back({index, *label});
        ++label;
      }
    }
    result_.notes.train = shown(train_.origin);
    result_.notes.validation = shown(validation_.origin);
  }

  const datasets::ImageList& list_;
  const Reading& reading_;
  FolderLayout folders_;
  std::optional<ImageFinder> finder_;
  std::optional<InputError> table_error_;
  std::vector<std::string> first_header_;
  NamedSplit train_;
  NamedSplit validation_;
  bool by_table_ = false;
  Labelling result_;
};

}  // namespace

InputError unknown_class(const std::string& name, const Path& place, const std::vector<std::string>& classes) {
  const auto twin = std::ranges::find(classes, core::lower_case(name), core::lower_case);
  return {fmt::format("the class '{}' in {} has no training images", shown(name), place.string()),
          fmt::format("give it the name that it has in the training split ({}), or remove it",
                      twin == classes.end() ? listed(classes) : shown(*twin))};
}

Labelling label_images(const datasets::ImageList& list, const Reading& reading) {
  if (reading.layout != kFirstReleaseLayout) return Labeller(list, reading).label();
  if (list.numbered || !reading.val_data.empty() || !reading.val_labels.empty()) {
    throw InputError("--layout 0.1.0 is only for class folders, without --val-data or --val-labels",
                     "leave it out, or give a pattern such as CLASS");
  }
  return label_as_first_release(list);
}

}  // namespace gputrain::images
