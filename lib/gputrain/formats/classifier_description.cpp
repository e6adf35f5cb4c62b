#include "gputrain/formats/classifier_description.h"

#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/formats/json.h"

namespace gputrain::formats {

namespace {

using Description = ClassifierDescription;

constexpr const char* kDescriptionKey = "gputrain.classifier";
constexpr std::int64_t kMaxSide = 65'535;

/// JSON's strings are UTF-8, and a folder's name need not be. Such a name is stored as a list of its bytes.
Json stored_name(const std::string& name) {
  return Json::parse(to_text(name)) == name ? Json(name) : Json(std::vector<unsigned char>(name.begin(), name.end()));
}

std::string restored_name(const Json& stored) {
  if (!stored.is_array()) return stored;
  const std::vector<unsigned char> bytes = stored;
  return {bytes.begin(), bytes.end()};
}

Description::Split split_from(const Json& stored) {
  Description::Split split{.kind = stored.at("kind"), .training_data = stored.at("training_data")};
  if (split.kind != "hold-out") return split;
  stored.at("share").get_to(split.share);
  stored.at("seed").get_to(split.seed);
  stored.at("reading").get_to(split.reading);
  stored.at("thumbnails").get_to(split.thumbnails);
  if (!(split.share > 0 && split.share < 1)) throw std::runtime_error("the share that was held out is impossible");
  return split;
}

Description description_from(const Json& stored) {
  const auto length = [&](const char* name) {
    const Json& value = stored.at(name);
    if (!value.is_number_integer() || value < 1 || value > kMaxSide)
      throw std::runtime_error(fmt::format("'{}' is impossible", name));
    return value.get<int>();
  };
  Description description{.model = stored.at("model"),
                          .channels = length("channels"),
                          .height = length("height"),
                          .width = length("width"),
                          .crop = stored.at("crop"),
                          .normalize = stored.at("normalize"),
                          .split = split_from(stored.at("split"))};
  for (const Json& name : stored.at("classes").get_ref<const Json::array_t&>())
    description.classes.push_back(restored_name(name));
  if (description.classes.empty()) throw std::runtime_error("it has no classes");
  if (description.crop != 1 && description.crop != Description::kTrimmed) throw std::runtime_error("'crop' is unknown");
  return description;
}

}  // namespace

std::map<std::string, std::string> to_metadata(const Description& description) {
  const Description::Split& split = description.split;
  Json stored = {{"format_version", Description::kFormatVersion},
                 {"model", description.model},
                 {"channels", description.channels},
                 {"height", description.height},
                 {"width", description.width},
                 {"crop", description.crop},
                 {"normalize", description.normalize},
                 {"split", {{"kind", split.kind}, {"training_data", split.training_data}}}};
  for (const std::string& name : description.classes) stored["classes"].push_back(stored_name(name));
  if (split.kind == "hold-out") {
    stored["split"].update(
        {{"share", split.share}, {"seed", split.seed}, {"reading", split.reading}, {"thumbnails", split.thumbnails}});
  }
  return {{kDescriptionKey, to_text(stored)}};
}

std::optional<Description> find_description(const std::map<std::string, std::string>& metadata,
                                            const std::string& file) {
  const auto found = metadata.find(kDescriptionKey);
  if (found == metadata.end()) return std::nullopt;
  try {
    const Json stored = object_or_empty(found->second);
    if (stored.at("format_version").get<double>() <= Description::kFormatVersion) return description_from(stored);
  } catch (const std::exception& error) {
    throw InputError(fmt::format("the description inside {} is damaged: {:.200}", file, error.what()),
                     "copy the file again");
  }
  throw InputError(file + " was written by a later gputrain", "use that release, or a later one");
}

}  // namespace gputrain::formats
