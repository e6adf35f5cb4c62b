#include <boost/locale/encoding_utf.hpp>
#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/pickle.h"
#include "gputrain/images/array_source.h"
#include "gputrain/images/formats.h"
#include "gputrain/images/unpacked_cache.h"

namespace gputrain::images {

namespace {

constexpr std::int64_t kSide = 32;
constexpr std::int64_t kImageBytes = 3 * kSide * kSide;

struct Version {
  std::string format;
  std::int64_t classes = 0;
  std::vector<std::string> train;
  std::string test;
  std::string names;
  /// Before each image of the binary versions; the last is the label. 0 for the Python versions.
  std::int64_t label_bytes = 0;
  std::string_view labels_key;
  std::string_view names_key;
};

std::vector<Version> versions() {
  const auto batches = [](const char* ending) {
    std::vector<std::string> names;
    for (int batch = 1; batch <= 5; ++batch) names.push_back(fmt::format("data_batch_{}{}", batch, ending));
    return names;
  };
  return {{"CIFAR-10 (binary)", 10, batches(".bin"), "test_batch.bin", "batches.meta.txt", 1},
          {"CIFAR-10 (Python)", 10, batches(""), "test_batch", "batches.meta", 0, "labels", "label_names"},
          {"CIFAR-100 (binary)", 100, {"train.bin"}, "test.bin", "fine_label_names.txt", 2},
          {"CIFAR-100 (Python)", 100, {"train"}, "test", "meta", 0, "fine_labels", "fine_label_names"}};
}

/// In protocol 2, Python 3 writes bytes as a call that encodes a string.
std::string_view text_of(const formats::Pickled& object) {
  return (object.calls("encode") ? object.argument(0) : object).as_text();
}

const formats::Pickled& entry_of(const formats::Pickled& dict, std::string_view key) {
  for (std::size_t i = 1; i < dict.items.size(); i += 2) {
    if (text_of(*dict.items[i - 1]) == key) return *dict.items[i];
  }
  throw std::runtime_error(fmt::format("it has no entry '{}'", key));
}

/// Each character of that string stands for one byte.
std::string encoded_bytes(std::string_view text) {
  const std::u16string characters = boost::locale::conv::utf_to_utf<char16_t>(text.data(), text.data() + text.size());
  return {characters.begin(), characters.end()};
}

/// The bytes of a pickled NumPy array of one image a row.
const formats::Pickled& pixels_of(const formats::Pickled& array) {
  const bool buffered = array.calls("_frombuffer");  // protocol 5
  if (!buffered && (!array.calls("_reconstruct") || array.state == nullptr)) {
    throw std::runtime_error("its data is not a NumPy array");
  }
  const formats::Pickled& dtype = buffered ? array.argument(1) : array.state->item(2);
  const formats::Pickled& shape = buffered ? array.argument(2) : array.state->item(1);
  const bool row_major = buffered ? array.argument(3).as_text() == "C" : array.state->item(3).as_integer() == 0;
  if (dtype.argument(0).as_text() != "u1" || !row_major || shape.item(1).as_integer() != kImageBytes) {
    throw std::runtime_error("its data is not rows of 3072 bytes");
  }
  return buffered ? array.argument(0) : array.state->item(4);
}

void add_batch(const Version& version, std::shared_ptr<const core::MappedFile> file, ImageArray& array) {
  std::string_view records = file->bytes();
  std::vector<std::int64_t> labels;
  if (version.label_bytes == 0) {
    const formats::Pickle pickle(records);
    labels = entry_of(pickle.root(), version.labels_key).as_integers();
    const formats::Pickled& pixels = pixels_of(entry_of(pickle.root(), "data"));
    records = text_of(pixels);
    if (pixels.calls("encode")) {
      file = map_unpacked(file->bytes(), [&](core::OutputFile& output) { output.write(encoded_bytes(records)); });
      records = file->bytes();
    }
  } else {
    for (std::size_t at = version.label_bytes - 1; at < records.size(); at += array.stride.image) {
      labels.push_back(static_cast<std::uint8_t>(records[at]));
    }
  }
  if (labels.empty() || std::ssize(records) != std::ssize(labels) * array.stride.image) {
    throw std::runtime_error("it is truncated, or its labels and images differ in number");
  }
  array.blocks.push_back({file, records.data() + version.label_bytes, std::ssize(labels)});
  array.labels.insert(array.labels.end(), labels.begin(), labels.end());
}

template <typename Read>
void read_part(const Version& version, const Path& path, Read read) {
  const auto file = std::make_shared<const core::MappedFile>(path);
  try {
    read(file);
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("{} is not a whole file of {}: {}", path.string(), version.format, error.what()),
                     "copy or download it again");
  }
}

ImageArray read_split(const Version& version, const Path& folder, const std::vector<std::string>& files) {
  ImageArray array{.name = folder,
                   .channels = 3,
                   .height = kSide,
                   .width = kSide,
                   .stride = {version.label_bytes + kImageBytes, kSide, 1, kSide * kSide}};
  for (const std::string& name : files) {
    read_part(version, folder / name, [&](const auto& file) { add_batch(version, file, array); });
  }
  return array;
}

std::vector<std::string> read_classes(const Version& version, const Path& folder) {
  std::vector<std::string> names;
  if (!std::filesystem::exists(folder / version.names)) {
    while (std::ssize(names) < version.classes) names.push_back(std::to_string(names.size()));
    return names;
  }
  read_part(version, folder / version.names, [&](const auto& file) {
    if (version.label_bytes > 0) {
      names = core::words_of(file->bytes().substr(0, 1 << 16));
    } else {
      const formats::Pickle pickle(file->bytes());
      const auto& listed = entry_of(pickle.root(), version.names_key).as_sequence();
      for (const formats::Pickled* name : listed) names.emplace_back(text_of(*name).substr(0, 100));
    }
    if (std::ssize(names) != version.classes) {
      throw std::runtime_error(fmt::format("it names {} classes", names.size()));
    }
  });
  return names;
}

}  // namespace

std::optional<Collection> read_cifar(const Path& folder) {
  for (const Version& version : versions()) {
    const auto is_there = [&](const std::string& name) { return std::filesystem::is_regular_file(folder / name); };
    if (std::ranges::none_of(version.train, is_there)) continue;
    ImageArray train = read_split(version, folder, version.train);
    ImageArray test = read_split(version, folder, {version.test});
    Collection collection =
        collect_arrays(version.format, std::move(train), std::move(test), read_classes(version, folder));
    collection.notes.train = core::join(version.train, ", ");
    collection.notes.validation = version.test;
    collection.augment = "crop";
    return collection;
  }
  return std::nullopt;
}

}  // namespace gputrain::images
