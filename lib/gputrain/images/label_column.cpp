#include <algorithm>
#include <boost/locale/encoding_utf.hpp>
#include <fmt/format.h>
#include <map>
#include <unordered_map>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/images/label_table.h"

namespace gputrain::images {

namespace {

using Cells = std::vector<std::string_view>;

/// In a shorter table, each image may well have a class of its own.
constexpr std::size_t kFewRows = 8;

Cells cells_of(const LabelTable& table, std::size_t column) {
  Cells cells;
  for (const Row& row : table.rows) cells.push_back(row.cell(column));
  return cells;
}

bool is_missing(std::string_view cell) {
  return is_among(cell, {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "NULL", "null", "#DIV/0!", "#REF!",
                         "#VALUE!", "#NAME?", "#NUM!"});
}

Role role_in_cell(std::string_view heading, std::string_view cell) {
  const Role flagged = heading_key(heading).starts_with("is") ? split_name(heading).role : Role::none;
  if (flagged == Role::none) return split_name(cell).role;
  const bool is_set = is_among(core::lower_case(cell), {"1", "true", "yes"});
  return is_set ? flagged : flagged == Role::train ? Role::test : Role::train;
}

std::optional<std::size_t> split_column(const LabelTable& table) {
  const std::size_t width = table.width();
  for (std::size_t column = 0; column < width; ++column) {
    const std::string_view heading = table.header.cell(column);
    if (column == table.file_column || is_label_heading(heading)) continue;
    std::map<std::string_view, std::size_t> counts;
    for (const Row& row : table.rows) {
      if (++counts[row.cell(column)] == 1 && counts.size() > kFewRows) break;
    }
    std::size_t named = 0;
    for (const auto& [cell, count] : counts) named += role_in_cell(heading, cell) == Role::none ? 0 : count;
    if (2 * named > table.rows.size()) return column;
  }
  return std::nullopt;
}

/// One column for each class, with a 1 in one of them.
std::optional<LabelColumn> one_hot_labels(const LabelTable& table, std::vector<std::size_t> columns) {
  std::erase_if(columns, [&](std::size_t column) {
    return table.header.cell(column).empty() || !std::ranges::all_of(table.rows, [&](const Row& row) {
             return row.cell(column).empty() || whole_number(row.cell(column)) == 0 ||
                    whole_number(row.cell(column)) == 1;
           });
  });
  if (columns.size() < 2) return std::nullopt;
  LabelColumn result{
      .name = fmt::format("the columns {} to {}", table.column_name(columns[0]), table.column_name(columns.back())),
      .is_certain = true};
  for (const Row& row : table.rows) {
    std::vector<std::string> set;
    for (const std::size_t column : columns) {
      if (whole_number(row.cell(column)) == 1) set.emplace_back(table.header.cell(column));
    }
    if (set.size() != 1 && !row.cell(columns[0]).empty()) {
      throw InputError(fmt::format("{} has a 1 in {} of {}, but an image has exactly one class", table.place(row),
                                   set.size(), result.name),
                       "choose one column with --label-column; gputrain-train does not learn several labels an image");
    }
    result.labels.push_back(set.size() == 1 ? set[0] : "");
  }
  return result;
}

/// Refuses measurements, captions and lists of labels, each value of which would become a class.
void check_classes(const LabelTable& table, const LabelColumn& column, bool is_chosen) {
  std::map<std::string, const Row*> values;
  for (std::size_t index = 0; index < table.rows.size(); ++index)
    values.try_emplace(column.labels[index], &table.rows[index]);
  values.erase("");
  const auto refuse = [&](const std::string& value, const std::string& fault, const std::string& remedy) {
    throw InputError(fmt::format("{}: the label '{}' {}", table.place(*values.at(value)), shown(value), fault), remedy);
  };
  const std::string insist = "if each value of " + column.name + " is a class, say so with --label-column";
  for (const auto& [value, row] : values) {
    if (boost::locale::conv::utf_to_utf<char>(value) != value) {
      throw InputError(table.place(*row) + " is not UTF-8 text", "save the table as 'CSV UTF-8'");
    }
    if (value.starts_with('"') && std::ranges::count(value, '"') == 1)
      refuse(value, "has no closing quote", "correct that line");
    if (is_chosen) continue;
    if (!whole_number(value) && value.find_first_of(".,") != std::string::npos &&
        core::parse_number(core::replace_all(value, ",", "."))) {
      refuse(value, "is not a whole number, so it looks like a measurement", insist);
    }
    std::string spaced = value;
    std::ranges::replace_if(spaced, [](char letter) { return letter == '|' || letter == ';' || letter == ','; }, '\n');
    if (spaced == value) std::ranges::replace(spaced, ' ', '\n');
    const std::vector<std::string> parts = core::split(spaced, '\n');
    const auto is_label = [&](const std::string& part) {
      return values.contains(name_key(part)) || whole_number(part);
    };
    const auto is_word = [](const std::string& part) { return !whole_number(part); };
    if (parts.size() > 1 && (std::ranges::all_of(parts, is_label) || value.find('|') != std::string::npos) &&
        (std::ranges::all_of(parts, is_word) || std::ranges::none_of(parts, is_word))) {
      refuse(value, "looks like several labels, but an image has one class", insist);
    }
  }
}

/// The labels as names of `classes`, if they are written in one of ImageNet's ways.
void translate_imagenet(std::vector<std::string>& labels, const std::vector<std::string>& classes,
                        bool has_two_columns) {
  const auto is_wordnet_id = [](std::string_view name) {
    return name.starts_with('n') && core::parse_integer(name.substr(1));
  };
  if (classes.empty() || !std::ranges::all_of(classes, is_wordnet_id)) return;
  // Caffe's lists count from 0 in the order of the folders. The development kit counts from 1, in another order.
  const bool is_caffe = has_two_columns && std::ranges::count(labels, "0") > 0 &&
                        std::ranges::all_of(labels, [&](const std::string& label) {
                          const std::int64_t number = core::parse_integer(label).value_or(-1);
                          return number >= 0 && number < std::ssize(classes);
                        });
  for (std::string& label : labels) {
    const std::string first = label.substr(0, label.find(' '));  // boxes follow it in LOC_val_solution.csv
    label = is_caffe ? classes[*core::parse_integer(label)] : is_wordnet_id(first) ? first : label;
  }
}

LabelColumn column_labels(const LabelTable& table, std::size_t column, const std::vector<std::string>& classes) {
  LabelColumn result{.name = "the column " + table.column_name(column),
                     .is_certain = is_label_heading(table.header.cell(column))};
  for (const Row& row : table.rows)
    result.labels.push_back(is_missing(row.cell(column)) ? "" : name_key(row.cell(column)));
  translate_imagenet(result.labels, classes, table.rows[0].cells.size() == 2);
  return result;
}

/// The columns that may hold labels: not the row numbers, nor others in which every cell differs.
std::vector<std::size_t> open_columns(const LabelTable& table) {
  std::vector<std::size_t> columns;
  const auto splits = split_column(table);
  const std::size_t width = table.width();
  for (std::size_t column = 0; column < width; ++column) {
    const Cells cells = cells_of(table, column);
    const std::set<std::string_view> values(cells.begin(), cells.end());
    const std::string_view heading = table.header.cell(column);
    const bool is_index = !table.header.cells.empty() && is_among(heading_key(heading), {"", "unnamed", "index"});
    const bool all_differ = values.size() == cells.size() && (cells.size() > kFewRows || is_index) &&
                            !is_label_heading(heading) && heading != "PredictionString";
    if (column != table.file_column && column != splits && !all_differ && *values.rbegin() != "")
      columns.push_back(column);
  }
  return columns;
}

}  // namespace

bool is_one_to_one(const Cells& first, const Cells& second) {
  std::unordered_map<std::string_view, std::string_view> forth;
  std::unordered_map<std::string_view, std::string_view> back;
  for (std::size_t index = 0; index < first.size(); ++index) {
    if (forth.try_emplace(first[index], second[index]).first->second != second[index]) return false;
    if (back.try_emplace(second[index], first[index]).first->second != first[index]) return false;
  }
  return true;
}

std::optional<std::vector<Role>> find_splits(const LabelTable& table) {
  const auto column = split_column(table);
  if (!column) return std::nullopt;
  std::vector<Role> roles;
  roles.reserve(table.rows.size());
  for (const Row& row : table.rows) roles.push_back(role_in_cell(table.header.cell(*column), row.cell(*column)));
  return roles;
}

std::optional<LabelColumn> find_labels(const LabelTable& table, const std::vector<std::string>& classes,
                                       const Reading& reading) {
  if (table.rows.empty()) return std::nullopt;
  std::vector<std::size_t> columns = open_columns(table);
  if (columns.empty() && (reading.label_column.empty() || table.width() < 2)) return std::nullopt;
  if (!reading.label_column.empty()) {
    LabelColumn chosen = column_labels(table, table.column(reading.label_column, "--label-column"), classes);
    check_classes(table, chosen, /*is_chosen=*/true);
    chosen.is_certain = true;
    return chosen;
  }
  const auto narrow = [&](const auto& fits) {
    std::vector<std::size_t> fitting;
    std::ranges::copy_if(columns, std::back_inserter(fitting), fits);
    if (!fitting.empty()) columns = fitting;
    return !fitting.empty();
  };
  const bool is_named = narrow([&](std::size_t column) { return is_label_heading(table.header.cell(column)); });
  const bool is_known = !classes.empty() && narrow([&](std::size_t column) {
    const std::vector<std::string> labels = column_labels(table, column, classes).labels;
    return std::ranges::count(match_names(labels, classes), -1) == std::ranges::count(labels, "");
  });
  const auto is_alike = [&](std::size_t column) {
    return is_one_to_one(cells_of(table, columns[0]), cells_of(table, column));
  };
  if (!is_named && !is_known) {
    if (auto labels = one_hot_labels(table, columns)) return labels;
  }
  // A class's number and its name say the same, and the name says it better.
  if (std::ranges::all_of(columns, is_alike)) {
    narrow([&](std::size_t column) { return !whole_number(table.rows[0].cell(column)); });
    columns.resize(1);
  }
  if (columns.size() > 1) {
    std::vector<std::string> names;
    names.reserve(columns.size());
    for (const std::size_t column : columns) names.push_back(table.column_name(column));
    throw InputError(
        fmt::format("the labels in {} can be any of the columns {}", table.path.string(), listed(names, 12)),
        "choose one, as in --label-column " + core::shell_quote(names[0]));
  }
  LabelColumn result = column_labels(table, columns[0], classes);
  result.is_certain = is_named || is_known;
  check_classes(table, result, /*is_chosen=*/is_known);
  return result;
}

}  // namespace gputrain::images
