#include "gputrain/images/table_splits.h"

#include <algorithm>
#include <fmt/format.h>

#include "gputrain/core/text.h"

namespace gputrain::images {

namespace {

/// The rows of a table that have one fault.
struct LeftOut {
  std::int64_t count = 0;
  const Row* first = nullptr;

  void add(const Row& row) { first = count++ == 0 ? &row : first; }
};

}  // namespace

TableSplits::TableSplits(const ImageFinder& finder, const Reading& reading, std::vector<std::string> classes)
    : finder_(finder), reading_(reading), classes_(std::move(classes)) {}

void TableSplits::enter(std::map<std::int64_t, Entry>& entries, std::int64_t image, const Entry& entry,
                        const LabelTable& table) {
  const auto [found, is_new] = entries.try_emplace(image, entry);
  if (is_new) return;
  Entry& earlier = found->second;
  if (match_names({entry.label}, {earlier.label})[0] != 0) {
    const bool is_same_table = earlier.table == entry.table;
    throw InputError(fmt::format("{} has the label '{}' in {}, line {}, and '{}' in {}, line {}",
                                 shown(finder_.list().images[image].name), shown(earlier.label),
                                 is_same_table ? table.name : tables_[earlier.table], earlier.line, shown(entry.label),
                                 table.name, entry.line),
                     is_same_table
                         ? "keep one row for each image; gputrain-train does not learn several labels an image"
                         : "choose one table with " + reading_.labels_option);
  }
  if (earlier.role == entry.role || entry.role == Role::none) return;
  if (earlier.role == Role::train || entry.role == Role::train) in_two_splits_ += earlier.role == Role::none ? 0 : 1;
  if (earlier.role <= Role::train || entry.role == Role::val) earlier = entry;
}

bool TableSplits::add(const LabelTable& table) {
  const auto column = find_labels(table, classes_, reading_);
  if (!column) return false;
  if (table.role == Role::test && !tables_.empty()) {
    // A contest's test table has other facts about the images, or one label that stands in for all.
    if (!certain_column_.empty() && !column->is_certain) return false;
    if (std::ranges::count(column->labels, column->labels[0]) == std::ssize(column->labels)) return false;
  }
  const auto roles = find_splits(table);
  std::map<std::int64_t, Entry> entries = entries_;
  LeftOut absent;
  LeftOut unlabelled;
  for (std::size_t index = 0; index < table.rows.size(); ++index) {
    const Row& row = table.rows[index];
    const std::string_view name = row.cell(table.file_column);
    const Role said = roles ? (*roles)[index] : table.role;
    const std::vector<std::int64_t> images = finder_.find(name, folder_name(table.name), said);
    if (images.empty()) {
      absent.add(row);
      continue;
    }
    if (images.size() > 1) {
      throw InputError(
          fmt::format("{}: '{}' can be {} or {}", table.place(row), shown(name),
                      shown(finder_.list().images[images[0]].name), shown(finder_.list().images[images[1]].name)),
          fmt::format("write the folders in the table, or give only one folder as the data, with {} {}",
                      reading_.labels_option, core::shell_quote(table.path.string())));
    }
    if (!table.header.cells.empty() && row.cells.size() > table.header.cells.size()) {
      throw InputError(fmt::format("{} has {} cells, and the header has {}", table.place(row), row.cells.size(),
                                   table.header.cells.size()),
                       "give each column a heading, and put quotes around a cell that holds the delimiter");
    }
    const Role own = finder_.role_of(images[0]);
    const Role role = roles || said > Role::train || own == Role::none ? said : own;
    if (column->labels[index].empty()) {
      if (role != Role::test) unlabelled.add(row);
    } else if (!roles || said != Role::none) {
      enter(entries, images[0], {column->labels[index], role, tables_.size(), row.line}, table);
    }
  }
  if (absent.count == std::ssize(table.rows)) return false;
  entries_ = std::move(entries);
  if (tables_.empty() && column->is_certain) certain_column_ = column->name;
  tables_.push_back(table.name);
  layouts_.push_back(fmt::format("{} names the files in the column {} and their classes in {}", shown(table.name),
                                 table.column_name(table.file_column), column->name));
  if (absent.count > 0) {
    notes_.warn(
        fmt::format("no image was found for {} of {}, such as '{}' in line {}", core::counted(absent.count, "row"),
                    table.path.string(), shown(absent.first->cell(table.file_column)), absent.first->line),
        "those rows are left out; check that all images were copied");
  }
  if (unlabelled.count > 0) {
    notes_.warn(fmt::format("there is no label in {} of {}, such as line {}", core::counted(unlabelled.count, "row"),
                            table.path.string(), unlabelled.first->line),
                "those images are left out; an empty cell, NA and NaN are no class");
  }
  for (const std::string& heading : roles ? std::vector<std::string>() : table.header.cells) {
    if (heading_key(heading) != "split") continue;
    notes_.warn(
        fmt::format("the column {} of {} is not used, as it does not name splits", shown(heading), table.path.string()),
        "write train, val and test in it");
  }
  return true;
}

NamedSplit TableSplits::split(Role role) const {
  NamedSplit result;
  std::set<std::size_t> used;
  for (const auto& [image, entry] : entries_) {
    if (std::max(entry.role, Role::train) != role) continue;
    result.classes[entry.label].push_back(image);
    used.insert(entry.table);
  }
  std::vector<std::string> names;
  names.reserve(used.size());
  for (const std::size_t table : used) names.push_back(tables_[table]);
  result.origin = listed(names);
  return result;
}

void TableSplits::report(Notes& notes) const {
  for (const std::string& layout : layouts_) notes.layout += (notes.layout.empty() ? "" : "; ") + layout;
  std::ranges::copy(notes_.warnings, std::back_inserter(notes.warnings));
  if (in_two_splits_ > 0) {
    notes.warn(
        fmt::format("the tables put {} in the training split and in another", core::counted(in_two_splits_, "image")),
        "those are not trained on; list each image in one split");
  }
}

void compare_with_folders(const LabelTable& table, const FolderLayout& folders, const ImageFinder& finder,
                          const Reading& reading, Notes& notes) {
  std::vector<const std::string*> classes(finder.list().images.size());
  std::size_t trained = 0;
  for (const auto& [name, images] : folders.train.classes) {
    for (const std::int64_t image : images) classes[image] = &name, ++trained;
  }
  const auto roles = find_splits(table);
  std::vector<const Row*> rows;
  std::vector<std::string_view> by_folders;
  bool has_other_split = false;
  for (std::size_t index = 0; index < table.rows.size(); ++index) {
    const Role role = roles ? (*roles)[index] : table.role;
    const auto images = finder.find(table.rows[index].cell(table.file_column), folder_name(table.name), role);
    if (images.size() > 1) return;  // the names say nothing without their folders
    if (images.empty() || classes[images[0]] == nullptr) continue;
    rows.push_back(&table.rows[index]);
    by_folders.emplace_back(*classes[images[0]]);
    has_other_split |= role > Role::train;
  }
  const std::string option = fmt::format("{} {}", reading.labels_option, core::shell_quote(table.path.string()));
  if (has_other_split && folders.validation.classes.empty() && !reading.is_test_set) {
    notes.warn(table.path.string() + " sets images aside from training, but the class folders are used without it",
               roles ? "give " + option + " to use its splits" : "give it with --val-labels to validate on its images");
  }
  if (2 * rows.size() < trained) return;
  const std::size_t width = table.width();
  for (std::size_t column = 0; column < width; ++column) {
    std::vector<std::string_view> cells;
    cells.reserve(rows.size());
    for (const Row* row : rows)
      cells.push_back(
          row->cell(column).substr(0, table.header.cell(column) == "PredictionString" ? 9 : std::string::npos));
    if (column != table.file_column && is_one_to_one(cells, by_folders)) return;
  }
  const bool says_labels = std::ranges::any_of(table.header.cells, is_label_heading) ||
                           mentions(table.path.stem().string(), {"label", "truth"});
  std::optional<LabelColumn> column;
  try {
    column = find_labels(table, {}, reading);
    if (!column) return;
    std::vector<std::string_view> labels;
    labels.reserve(rows.size());
    for (const Row* row : rows) labels.emplace_back(column->labels[row - table.rows.data()]);
    if (is_one_to_one(labels, by_folders)) return;
  } catch (const InputError&) {
    if (!says_labels) return;  // it holds sizes, boxes or the like
  }
  if (!says_labels && !column->is_certain) {
    notes.warn(fmt::format("the folders give the classes, and {} of {} is not used", column->name, table.path.string()),
               "give " + option + " if that column holds the labels");
    return;
  }
  std::vector<std::string> names;
  names.reserve(folders.train.classes.size());
  for (const auto& folder : folders.train.classes) names.push_back(folder.first);
  throw InputError(
      fmt::format("the images in {} are labelled in two ways that differ:\n    1. by the {} folders {}\n    2. by {}",
                  finder.list().root.string(), names.size(), listed(names), table.path.string()),
      fmt::format("for 1, give --layout {}; for 2, give {}", core::shell_quote(folders.pattern), option));
}

}  // namespace gputrain::images
