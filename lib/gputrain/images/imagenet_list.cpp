#include <algorithm>
#include <fmt/format.h>
#include <map>

#include "gputrain/core/error.h"
#include "gputrain/images/label_table.h"

namespace gputrain::images {

namespace {

/// 50,000 labels take half a megabyte.
constexpr std::size_t kMaxListBytes = std::size_t{2} << 20;

std::vector<Row> rows_of_list(const Path& path) {
  return parse_csv(core::read_part(path, 0, kMaxListBytes), ' ', path);
}

/// The numbers of the development kit are not in the order of the folders' names.
std::map<std::string, std::string> wordnet_ids(const Path& ground_truth, const datasets::ImageList& list) {
  Path file = ground_truth.parent_path() / "map_clsloc.txt";
  for (const std::string& other : list.others) {
    if (base_name(other) == "map_clsloc.txt") file = list.root / other;
  }
  if (!std::filesystem::exists(file)) {
    throw InputError(ground_truth.string() + " numbers the classes as meta.mat does, which gputrain does not read",
                     "put the development kit's map_clsloc.txt beside it, or use LOC_val_solution.csv");
  }
  std::map<std::string, std::string> ids;
  for (const Row& row : rows_of_list(file)) ids.emplace(row.cell(1), row.cell(0));
  return ids;
}

}  // namespace

std::optional<std::vector<Row>> read_imagenet_list(const Path& path, const ImageFinder& finder, bool is_given) {
  const auto image_name = [](std::int64_t line) { return fmt::format("ILSVRC2012_val_{:08}", line); };
  const std::string stem = path.stem();
  const bool is_named_so = mentions(stem, {"val"}) && mentions(stem, {"truth", "label"});
  if (!(is_given || is_named_so) || !finder.knows(image_name(1))) return std::nullopt;
  std::vector<Row> rows = rows_of_list(path);
  // A CSV or TSV table has no spaces either.
  const auto is_one_word = [](const Row& row) {
    return row.cells.size() == 1 && row.cells[0].find_first_of(",;|\t") == std::string::npos;
  };
  if (rows.empty() || !std::ranges::all_of(rows, is_one_word) || finder.knows(rows.back().cells[0]))
    return std::nullopt;
  if (rows.back().line != std::ssize(rows)) {
    throw InputError(path.string() + " has empty lines, so it is not clear which image each label is for",
                     "write the label of image 1 in line 1, and so on");
  }
  const bool is_numbered = whole_number(rows[0].cells[0]).has_value();
  if (is_numbered && !mentions(stem, {"truth"})) {
    throw InputError(path.string() + " holds numbers, and does not say which class each stands for",
                     "use LOC_val_solution.csv, or write the names of the class folders in it");
  }
  const auto ids = is_numbered ? wordnet_ids(path, finder.list()) : std::map<std::string, std::string>();
  for (Row& row : rows) {
    const auto id = ids.find(row.cells[0]);
    if (is_numbered && id == ids.end()) {
      throw InputError(
          fmt::format("{}, line {}: map_clsloc.txt has no class {}", path.string(), row.line, shown(row.cells[0])),
          "copy both files again");
    }
    row.cells = {image_name(row.line), is_numbered ? id->second : row.cells[0]};
  }
  return rows;
}

}  // namespace gputrain::images
