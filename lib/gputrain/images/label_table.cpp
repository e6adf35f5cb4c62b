#include "gputrain/images/label_table.h"

#include <algorithm>
#include <fmt/format.h>
#include <map>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::images {

namespace {

constexpr std::uintmax_t kMaxTableBytes = std::uintmax_t{256} << 20;
/// The start of a file shows what it is, so a large table of something else costs no time.
constexpr std::size_t kProbedBytes = std::size_t{128} << 10;

bool is_file_heading(std::string_view heading) {
  const std::string key = heading_key(heading);
  return key.ends_with("path") || key.ends_with("paths") || key == "id" || key == "fname" || key == "name" ||
         key.starts_with("file") || key.starts_with("image") || key.starts_with("img") || key.starts_with("idcode");
}

/// How well a column names the images.
struct Naming {
  std::size_t found = 0;
  std::size_t with_extension = 0;
  bool has_heading = false;
  /// The row with the first name.
  std::size_t first = 0;

  /// Row numbers and labels can look like the names 1.jpg and 2.jpg, so a mere count comes last.
  auto rank() const { return std::tuple(found > 0, with_extension > 0, has_heading, found); }
};

Naming naming_of(const std::vector<Row>& rows, std::size_t column, const ImageFinder& finder) {
  Naming naming{.first = rows.size()};
  std::set<std::string_view> found;
  std::size_t hits = 0;
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const std::string_view cell = rows[index].cell(column);
    if (cell.empty()) continue;
    const bool is_known = finder.knows(cell);
    const bool has_extension = datasets::is_image_name(cell);
    if (is_known) found.insert(cell), ++hits;
    if (has_extension) ++naming.with_extension;
    if (is_known || has_extension) naming.first = std::min(naming.first, index);
    if (index < naming.first && is_file_heading(cell)) naming.has_heading = true;
  }
  const bool repeats = 2 * found.size() < hits;
  if (naming.with_extension > 0 || naming.has_heading || (!repeats && 4 * hits >= rows.size())) {
    naming.found = found.size();
  }
  return naming;
}

std::size_t width_of(const std::vector<Row>& rows) {
  std::size_t width = 0;
  for (const Row& row : rows) width = std::max(width, row.cells.size());
  return width;
}

std::vector<Naming> namings_of(const std::vector<Row>& rows, const ImageFinder& finder) {
  std::vector<Naming> namings;
  const std::size_t width = width_of(rows);
  namings.reserve(width);
  for (std::size_t column = 0; column < width; ++column) namings.push_back(naming_of(rows, column, finder));
  return namings;
}

/// A title may stand above the header, and the first rows may name images that are not here.
std::optional<std::size_t> header_row(const std::vector<Row>& rows, std::size_t file_column, std::size_t first_name) {
  std::optional<std::size_t> widest;
  for (std::size_t index = first_name; index-- > 0;) {
    const Row& row = rows[index];
    if (row.cells.size() < std::min<std::size_t>(rows[first_name].cells.size(), 2)) continue;
    if (is_file_heading(row.cell(file_column)) || std::ranges::any_of(row.cells, is_label_heading)) return index;
    if (!widest || row.cells.size() >= rows[*widest].cells.size()) widest = index;
  }
  return widest;
}

void refuse_wide_text(const Path& path, std::string_view start) {
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff") || start.find('\0') != std::string_view::npos) {
    throw InputError(path.string() + " is not UTF-8 text",
                     "save it as 'CSV UTF-8', not as UTF-16, 'Unicode' or a workbook");
  }
}

}  // namespace

std::string heading_key(std::string_view heading) { return core::join(words_in(heading), ""); }

bool is_label_heading(std::string_view heading) {
  const std::string key = heading_key(heading);
  for (const std::string_view word : {"label", "class", "category", "target", "diagnosis", "species", "breed"}) {
    if (key.starts_with(word) &&
        is_among(key.substr(word.size()), {"", "s", "es", "id", "name", "index", "idx", "num", "label"})) {
      return true;
    }
  }
  return is_among(key, {"dx", "groundtruth"});
}

std::size_t LabelTable::width() const { return header.cells.empty() ? width_of(rows) : header.cells.size(); }

std::string LabelTable::column_name(std::size_t column) const {
  return header.cell(column).empty() ? std::to_string(column + 1) : shown(header.cell(column));
}

std::size_t LabelTable::column(const std::string& wanted, std::string_view option) const {
  std::vector<std::string> names(width());
  for (std::size_t index = 0; index < names.size(); ++index) names[index] = column_name(index);
  for (const bool exactly : {true, false}) {
    const auto key = [&](const std::string& text) {
      return exactly ? name_key(text) : core::lower_case(name_key(text));
    };
    const auto found = std::ranges::find(names, key(wanted), key);
    if (found != names.end()) return found - names.begin();
  }
  const std::int64_t number = core::parse_integer(wanted).value_or(0);
  if (number >= 1 && number <= std::ssize(names)) return number - 1;
  throw InputError(fmt::format("{} has no column '{}'", path.string(), shown(wanted)),
                   fmt::format("give {} one of {}", option, listed(names, 20)));
}

std::string LabelTable::place(const Row& row) const { return fmt::format("{}, line {}", path.string(), row.line); }

std::optional<LabelTable> open_table(const Path& path, const ImageFinder& finder, const Reading& reading) {
  const Path inside = core::absolute_path(path).lexically_relative(core::absolute_path(finder.list().root / "."));
  LabelTable table{.path = path, .name = core::stays_inside(inside) ? inside.string() : path.string()};
  for (const Path& part : core::stays_inside(inside) ? inside : path.filename()) {
    if (const Role role = split_name(part.stem().string()).role; role != Role::none) table.role = role;
  }
  if (auto rows = read_imagenet_list(path, finder, path == reading.labels || path == reading.val_labels)) {
    table.rows = std::move(*rows);
    return table;
  }
  const std::string start = core::read_part(path, 0, kProbedBytes);
  refuse_wide_text(path, start);
  char delimiter = 0;
  std::vector<Naming> namings;
  std::vector<Row> probed;
  std::pair<Naming, bool> best;
  for (const char other : {'\t', ',', ';', '|', ' '}) {
    std::vector<Row> rows = parse_csv(start, other, path);
    std::vector<Naming> found = namings_of(rows, finder);
    if (found.empty()) continue;
    // With the wrong delimiter, a whole line that ends in a path still names its image.
    const Naming naming = *std::ranges::max_element(found, {}, &Naming::rank);
    const bool divides = naming.first < rows.size() && rows[naming.first].cells.size() > 1;
    if (naming.found == 0 || std::pair(divides, naming.rank()) <= std::pair(best.second, best.first.rank())) continue;
    best = {naming, divides};
    delimiter = other;
    namings = std::move(found);
    probed = std::move(rows);
  }
  if (delimiter == 0) return std::nullopt;
  if (std::filesystem::file_size(path) > kMaxTableBytes) {
    throw InputError(path.string() + " is larger than 256 MiB", "keep only the columns of file names and labels");
  }
  table.rows = parse_csv(core::read_file(path), delimiter, path);
  table.file_column = std::ranges::max_element(namings, {}, &Naming::rank) - namings.begin();
  const std::size_t first_name = namings[table.file_column].first;
  const auto header = header_row(probed, table.file_column, first_name);
  if (header) table.header = table.rows[*header];
  table.rows.erase(table.rows.begin(),
                   table.rows.begin() + static_cast<std::ptrdiff_t>(header ? *header + 1 : first_name));
  // Joined files repeat their header.
  std::erase_if(table.rows,
                [&](const Row& row) { return row.cells == table.header.cells || row.cells[0].starts_with("# "); });

  if (!reading.file_column.empty()) {
    table.file_column = table.column(reading.file_column, "--file-column");
    return table;
  }
  for (std::size_t column = table.file_column + 1; column < namings.size(); ++column) {
    if (namings[column].rank() != namings[table.file_column].rank()) continue;
    const bool is_same = std::ranges::all_of(table.rows, [&](const Row& row) {
      return image_stem(base_name(row.cell(column))) == image_stem(base_name(row.cell(table.file_column)));
    });
    if (is_same || is_label_heading(table.header.cell(column)) || is_annotation_name(table.header.cell(column)))
      continue;
    throw InputError(fmt::format("the columns {} and {} of {} can both be read as the names of the images",
                                 table.column_name(table.file_column), table.column_name(column), path.string()),
                     "choose one with --file-column");
  }
  return table;
}

}  // namespace gputrain::images
