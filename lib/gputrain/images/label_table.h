#pragma once

#include <optional>

#include "gputrain/images/csv.h"
#include "gputrain/images/image_finder.h"
#include "gputrain/images/reading.h"

namespace gputrain::images {

/// A table with a column that names images.
struct LabelTable {
  Path path;
  /// Its path from the data's folder on, if it is in there.
  std::string name;
  /// The split that its name gives.
  Role role = Role::none;
  /// Empty if it has none.
  Row header;
  std::vector<Row> rows;
  std::size_t file_column = 0;

  std::size_t width() const;
  /// The heading, or else the number.
  std::string column_name(std::size_t column) const;
  /// The column with this heading or number. Throws about `option` if there is none.
  std::size_t column(const std::string& wanted, std::string_view option) const;
  /// "FILE, line 3".
  std::string place(const Row& row) const;
};

/// Finds the delimiter, the header and the column of file names. Gives nothing if no column names the images.
std::optional<LabelTable> open_table(const Path& path, const ImageFinder& finder, const Reading& reading);

/// The heading without capitals, spaces and marks: "imageid" for "Image ID".
std::string heading_key(std::string_view heading);
bool is_label_heading(std::string_view heading);

/// A label for each row, which is empty where the table has none.
struct LabelColumn {
  std::vector<std::string> labels;
  /// For messages.
  std::string name;
  /// The user or a heading says that these are labels.
  bool is_certain = false;
};

/// Gives nothing if the table only lists files. Throws if it is not clear which column holds one class for each image.
/// `classes` are those that the labels should be among, if they are known.
std::optional<LabelColumn> find_labels(const LabelTable& table, const std::vector<std::string>& classes,
                                       const Reading& reading);

/// The split of each row, if a column gives it. A row of any other split has no role.
std::optional<std::vector<Role>> find_splits(const LabelTable& table);

/// Whether the cells of two columns go together one to one.
bool is_one_to_one(const std::vector<std::string_view>& first, const std::vector<std::string_view>& second);

/// ImageNet's lists of validation labels have no file names, since line 1 is about ILSVRC2012_val_00000001. This gives
/// them in two columns, with WordNet ids for labels, and nothing for any other file.
std::optional<std::vector<Row>> read_imagenet_list(const Path& path, const ImageFinder& finder, bool is_given);

}  // namespace gputrain::images
