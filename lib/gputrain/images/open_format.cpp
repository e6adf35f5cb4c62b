#include "gputrain/core/error.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/images/formats.h"
#include "gputrain/images/labelling.h"
#include "gputrain/images/names.h"

namespace gputrain::images {

namespace {

constexpr int kDeepestWrapper = 3;
/// So few pictures without labels only show what the arrays beside them hold.
constexpr int kMostPreviews = 20;

/// Where array files may be in place of `folder` itself: in the folders that torchvision makes, or in
/// the one folder that an archive unpacked to.
std::vector<Path> inner_folders(const Path& folder) {
  std::vector<Path> all;
  std::vector<Path> known;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    std::error_code broken;
    if (datasets::is_junk_file(name) || !entry.is_directory(broken)) continue;
    all.push_back(entry);
    if (name == "raw" || name.starts_with("cifar-10") || name == "gzip" || name.ends_with("MNIST"))
      known.push_back(entry);
  }
  std::ranges::sort(known);
  return all.size() == 1 ? all : known;
}

std::optional<Collection> read_arrays(const Path& folder, const Reading& reading, bool usual_names_only,
                                      int depth = 0) {
  if (auto found = read_idx(folder, reading, usual_names_only)) return found;
  if (auto found = read_cifar(folder)) return found;
  if (auto found = read_numpy(folder, reading, usual_names_only)) return found;
  if (!std::filesystem::is_directory(folder)) return std::nullopt;
  if (depth == kDeepestWrapper) return std::nullopt;
  std::optional<Collection> found;
  for (const Path& inner : inner_folders(folder)) {
    auto other = read_arrays(inner, reading, usual_names_only, depth + 1);
    if (found && other) {
      throw InputError(folder.string() + " holds several data sets", "name one of them, such as " + inner.string());
    }
    if (other) found = std::move(other);
  }
  return found;
}

/// Validation images inside the data's folder must not be trained on.
void leave_out(datasets::ImageList& list, const Path& val_data) {
  std::error_code absent;
  const Path inside = std::filesystem::relative(val_data, list.root / ".", absent);
  if (inside.empty() || !core::stays_inside(inside)) return;
  const auto is_inside = [&](const std::string& name) {
    return name == inside.native() || name.starts_with(inside.native() + "/");
  };
  std::erase_if(list.images, [&](const datasets::ImageFile& image) {
    return is_inside(image.shard < 0 ? image.name : list.shards[image.shard]);
  });
  std::erase_if(list.others, is_inside);
}

}  // namespace

Collection open_format(const Path& given, const Reading& reading) {
  const bool names_files = !(reading.labels.empty() && reading.val_labels.empty() && reading.layout.empty());
  if (given == "generated" && !names_files) return generated_images();
  const Path path = datasets::resolve_name(given, datasets::CatalogueItem::Kind::data, Environment::current());
  if (std::filesystem::is_regular_file(path) && datasets::is_table_name(path.native())) {
    Reading by_table = reading;
    by_table.labels = path;
    return open_format(path.has_parent_path() ? path.parent_path() : ".", by_table);
  }
  if (!names_files && std::filesystem::exists(path)) {
    if (auto found = read_arrays(path, reading, /*usual_names_only=*/true)) return *found;
  }
  datasets::ImageList list = datasets::list_files(path, reading.layout == kFirstReleaseLayout);
  if (!reading.val_data.empty() && reading.val_data != "none") leave_out(list, reading.val_data);
  // Arrays with other names may be features that were saved beside the images, so they come last.
  const auto other_arrays = [&] {
    return names_files ? std::nullopt : read_arrays(path, reading, /*usual_names_only=*/false);
  };
  if (list.images.empty()) {
    if (auto found = other_arrays()) return *found;
    datasets::refuse_without_images(list, path);
  }
  const bool are_previews = std::ssize(list.images) < kMostPreviews;
  try {
    return read_image_files(std::move(list), reading);
  } catch (const NoLabels&) {
    if (auto found = are_previews ? other_arrays() : std::nullopt) return *found;
    throw;
  }
}

}  // namespace gputrain::images
