#pragma once

#include "gputrain/images/folder_layout.h"
#include "gputrain/images/label_table.h"

namespace gputrain::images {

/// What tables say about the images.
class TableSplits {
 public:
  /// `classes` are those that the labels should be among, if they are known.
  TableSplits(const ImageFinder& finder, const Reading& reading, std::vector<std::string> classes);

  /// Returns false if the table holds no labels. Throws if it is at odds with itself or with an earlier one.
  bool add(const LabelTable& table);

  NamedSplit split(Role role) const;
  /// The tables that were added, by their names in the list.
  const std::vector<std::string>& tables() const { return tables_; }
  /// Adds the layout, and the rows that were left out.
  void report(Notes& notes) const;

 private:
  struct Entry {
    std::string label;
    Role role = Role::none;
    std::size_t table = 0;
    std::int64_t line = 0;
  };

  void enter(std::map<std::int64_t, Entry>& entries, std::int64_t image, const Entry& entry, const LabelTable& table);

  const ImageFinder& finder_;
  const Reading& reading_;
  std::vector<std::string> classes_;
  std::vector<std::string> tables_;
  std::vector<std::string> layouts_;
  /// The column of the first table, if its heading says that it holds labels.
  std::string certain_column_;
  std::map<std::int64_t, Entry> entries_;
  std::int64_t in_two_splits_ = 0;
  Notes notes_;
};

/// Throws if `table` gives the images of the class folders other classes than those do, and warns if it might.
void compare_with_folders(const LabelTable& table, const FolderLayout& folders, const ImageFinder& finder,
                          const Reading& reading, Notes& notes);

}  // namespace gputrain::images
