#include "gputrain/images/strays.h"

#include <fmt/format.h>
#include <map>
#include <set>

#include "gputrain/core/text.h"
#include "gputrain/images/names.h"

namespace gputrain::images {

namespace {

constexpr std::int64_t kComparedImages = 16;
/// A class with a folder for each patient has a name such as 1.png many times.
constexpr int kMostNamesakes = 4;

/// The image in the same folder whose name `name` continues with a word such as "mask", or null.
const datasets::ImageFile* masked_image(const datasets::ImageList& list, std::string_view name) {
  const std::string base = core::lower_case(base_name(name));
  for (const std::string_view word : {"mask", "segmentation", "seg", "gt", "label"}) {
    const std::size_t start = base.rfind(word);
    if (start == std::string::npos || start < 2 || std::string_view("_-. ").find(base[start - 1]) == std::string::npos)
      continue;
    if (words_in(base.substr(start))[0] != word) continue;
    const std::string stem(name.substr(0, name.size() - base.size() + start - 1));
    const auto found = std::ranges::lower_bound(list.images, stem + ".", {}, &datasets::ImageFile::name);
    if (found != list.images.end() && image_stem(found->name) == stem) return &*found;
  }
  return nullptr;
}

/// Empty for a corrupt image, and for a blank one, which equals others without being a copy.
std::string pixels_of(const ImageSource& source, std::int64_t index, Workspace& workspace) {
  try {
    const Raster raster = source.read(index, whole_image, workspace).raster;
    const std::size_t pixel = raster.channels * (raster.floats ? sizeof(float) : 1);
    const std::string_view bytes(static_cast<const char*>(raster.pixels), pixel * raster.width * raster.height);
    return std::string(bytes.starts_with(bytes.substr(pixel)) ? "" : bytes);
  } catch (const InputError&) {
    return "";  // loading it names it, or skips it
  }
}

}  // namespace

void warn_of_unlikely_classes(const std::vector<std::string>& classes, Notes& notes) {
  std::set<std::string> names;
  for (const std::string& name : classes) names.insert(core::lower_case(name));
  const auto is_unlikely = [&](const std::string& name) {
    const auto is_copy = [&](std::string_view end) {
      return name.ends_with(end) && names.contains(name.substr(0, name.size() - end.size()));
    };
    // Beside their opposites alone, "-" and "-1" are classes.
    return mentions(name, {"unlabel", "unsorted", "predict"}) || is_among(name, {"pred", "?"}) ||
           (name == "-" && !names.contains("+")) || (name == "-1" && names.contains("0") && names.contains("2")) ||
           is_copy(" - copy") || is_copy(" copy") || is_copy(" (1)");
  };
  std::vector<std::string> unlikely;
  for (const std::string& name : classes) {
    if (is_unlikely(core::lower_case(name))) unlikely.push_back("'" + name + "'");
  }
  if (!unlikely.empty()) {
    notes.warn("the classes include " + listed(unlikely),
               "take those images out of the data if they have no label, or are copies");
  }
  const std::string all = core::join({names.begin(), names.end()}, " ");
  if (is_among(all, {"input target", "inputs targets", "input output", "depth rgb", "hr lr"})) {
    notes.warn(fmt::format("the classes are {}, which may be the two sides of pairs of images", listed(classes)),
               "gputrain-train learns one class for each image; pairs need a program of your own");
  }
}

void warn_of_masks(const datasets::ImageList& list, Labelling& labelling) {
  std::int64_t count = 0;
  std::string example;
  for (const auto* images : {&labelling.train, &labelling.validation}) {
    for (const LabelledImage& image : *images) {
      const std::string& name = list.images[image.index].name;
      const datasets::ImageFile* masked = masked_image(list, name);
      if (masked != nullptr && count++ == 0)
        example = fmt::format("{} beside {}", shown(name), shown(base_name(masked->name)));
    }
  }
  if (count == 0) return;
  labelling.notes.warn(
      fmt::format("the classes include {} that may be masks, such as {}", core::counted(count, "file"), example),
      "move masks out of the class folders, or give --labels with a table that names only the images");
}

void warn_of_copies(const ImageSource& train, const ImageSource& validation, Notes& notes) {
  struct Sample {
    std::int64_t index = 0;
    int namesakes = 0;
  };
  if (validation.size() == 0 || validation.file_name(0).empty()) return;
  std::map<std::pair<std::int64_t, std::string_view>, Sample> samples;
  const std::int64_t count = std::min(validation.size(), kComparedImages);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t index = (2 * i + 1) * validation.size() / (2 * count);
    samples[{validation.label(index), validation.file_name(index)}] = {index};
  }
  const std::size_t checked = samples.size();
  Workspace workspace;
  std::vector<std::string> copies;
  for (std::int64_t index = 0; index < train.size(); ++index) {
    const auto sample = samples.find({train.label(index), train.file_name(index)});
    if (sample == samples.end() || ++sample->second.namesakes > kMostNamesakes) continue;
    const std::string pixels = pixels_of(train, index, workspace);
    if (pixels.empty() || pixels != pixels_of(validation, sample->second.index, workspace)) continue;
    copies.emplace_back(sample->first.second);
    samples.erase(sample);
  }
  if (copies.empty()) return;
  notes.warn(fmt::format("the training images include {} of the {} that were checked, such as {}, so val_accuracy "
                         "will be too high",
                         copies.size(), core::counted(static_cast<std::int64_t>(checked), "validation image"),
                         shown(copies[0])),
             "remove the copies from the training images, or give --val-data none to hold some images out");
}

}  // namespace gputrain::images
