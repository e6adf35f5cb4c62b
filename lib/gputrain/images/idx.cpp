#include <fmt/format.h>
#include <map>
#include <regex>
#include <set>

#define ZLIB_CONST
#include <zlib.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/images/array_source.h"
#include "gputrain/images/formats.h"
#include "gputrain/images/numbers.h"
#include "gputrain/images/unpacked_cache.h"

namespace gputrain::images {

namespace {

[[noreturn]] void refuse(const Path& file, std::string_view fault) {
  throw InputError(fmt::format("{} {}", file.string(), fault), "copy or download it again");
}

struct Header {
  std::vector<std::int64_t> shape;
  std::int64_t length = 0;
  std::int64_t file_size = 0;
  NumberType type;
};

Header header_of(std::string_view bytes, int dimensions, const Path& file) {
  Header header{.length = 4 + 4 * dimensions, .file_size = 1};
  if (std::ssize(bytes) < header.length) refuse(file, "is truncated: it has no whole header");
  static const std::map<char, NumberType> kTypes = {{8, {'u', 1, true}},  {9, {'i', 1, true}},  {11, {'i', 2, true}},
                                                    {12, {'i', 4, true}}, {13, {'f', 4, true}}, {14, {'f', 8, true}}};
  const char code = dimensions == 1 && kTypes.contains(bytes[2]) ? bytes[2] : char{8};
  if (!bytes.starts_with(std::string{0, 0, code, static_cast<char>(dimensions)})) {
    refuse(file, fmt::format("is not an IDX file of {} in {}", dimensions == 1 ? "numbers" : "bytes",
                             core::counted(dimensions, "dimension")));
  }
  header.type = kTypes.at(code);
  header.file_size = header.type.width;
  for (int axis = 1; axis <= dimensions; ++axis) {
    std::int64_t length = 0;
    for (const char byte : bytes.substr(4 * axis, 4)) length = length * 256 + static_cast<std::uint8_t>(byte);
    header.shape.push_back(length);
    if (__builtin_mul_overflow(header.file_size, length, &header.file_size) || header.file_size > INT64_MAX / 2) {
      refuse(file, "has absurd dimensions");
    }
  }
  header.file_size += header.length;
  return header;
}

/// Writes no more than the header promises, however much the stream holds.
void gunzip(std::string_view packed, int dimensions, const Path& file, core::OutputFile& output) {
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> end(&stream, inflateEnd);
  std::string buffer(std::size_t{1} << 20, 0);
  std::optional<std::int64_t> left;
  for (int status = Z_OK; status != Z_STREAM_END;) {
    stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
    stream.avail_in = std::min<std::size_t>(packed.size(), 1U << 30U);
    stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
    stream.avail_out = buffer.size();
    status = inflate(&stream, Z_NO_FLUSH);
    if (status == Z_BUF_ERROR) refuse(file, "is truncated");
    if (status != Z_OK && status != Z_STREAM_END) refuse(file, "is a damaged gzip file");
    packed.remove_prefix(reinterpret_cast<const char*>(stream.next_in) - packed.data());
    const std::string_view piece(buffer.data(), buffer.size() - stream.avail_out);
    if (!left) left = header_of(piece, dimensions, file).file_size;
    if (*left > kMaxUnpacked) throw InputError(file.string() + " unpacks to more than 64 GiB", "gunzip it first");
    *left -= std::ssize(piece);
    if (*left < 0) refuse(file, "is longer than its header says");
    output.write(piece);
    // Parallel compressors write several streams in a row.
    if (status == Z_STREAM_END && *left > 0) status = inflateReset(&stream);
  }
}

struct IdxFile {
  std::shared_ptr<const core::MappedFile> mapped;
  std::vector<std::int64_t> shape;
  std::string_view values;
  NumberType type;
};

IdxFile open_idx(const Path& file, int dimensions) {
  auto mapped = std::make_shared<const core::MappedFile>(file);
  if (const std::string_view packed = mapped->bytes(); packed.starts_with("\x1f\x8b")) {
    mapped = map_unpacked(packed, [&](core::OutputFile& output) { gunzip(packed, dimensions, file, output); });
  }
  const std::string_view bytes = mapped->bytes();
  Header header = header_of(bytes, dimensions, file);
  if (std::ssize(bytes) != header.file_size) {
    refuse(file, fmt::format("is {}: it has {} bytes, and its header calls for {}",
                             std::ssize(bytes) < header.file_size ? "truncated" : "too long", bytes.size(),
                             header.file_size));
  }
  return {mapped, std::move(header.shape), bytes.substr(header.length), header.type};
}

/// The files of one data set, by split and content, as in "train-images".
struct IdxSet {
  Path folder;
  /// Such as "emnist-letters-".
  std::string prefix;
  std::map<std::string, Path> files;
};

/// Browsers and unpackers turn the last hyphen but one into a dot.
std::smatch idx_name(const std::string& name) {
  static const std::regex pattern(R"((.*[-_.])?(train|t10k|test|val)-(images|labels)[-.]idx[13]-[a-z]+(\.gz)?)");
  std::smatch parts;
  if (name.find("idx") != std::string::npos && !datasets::is_junk_file(name)) std::regex_match(name, parts, pattern);
  return parts;
}

std::map<std::string, IdxSet> idx_sets(const Path& folder) {
  std::set<std::pair<bool, std::string>> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!idx_name(name).empty() && entry.is_regular_file()) names.emplace(name.ends_with(".gz"), name);
  }
  std::map<std::string, IdxSet> sets;
  for (const auto& [is_packed, name] : names) {
    const std::smatch parts = idx_name(name);
    IdxSet& set = sets.try_emplace(parts[1], IdxSet{folder, parts[1]}).first->second;
    set.files.emplace(parts.str(2) + "-" + parts.str(3), folder / name);
  }
  return sets;
}

std::optional<ImageArray> read_idx_split(const IdxSet& set, const std::vector<std::string>& splits) {
  const auto find = [&](const char* content) -> std::optional<Path> {
    for (const std::string& split : splits) {
      if (set.files.contains(split + content)) return set.files.at(split + content);
    }
    return std::nullopt;
  };
  const auto image_file = find("-images");
  const auto label_file = find("-labels");
  if (!image_file && !label_file) return std::nullopt;
  if (!image_file || !label_file) {
    refuse(set.folder / (set.prefix + splits[0] + (image_file ? "-labels-idx1-ubyte" : "-images-idx3-ubyte")),
           "is missing, both plain and as .gz");
  }
  const IdxFile images = open_idx(*image_file, 3);
  const IdxFile labels = open_idx(*label_file, 1);
  const std::int64_t height = images.shape[1];
  const std::int64_t width = images.shape[2];
  std::vector<std::int64_t> numbers(labels.shape[0]);
  for (std::int64_t i = 0; i < labels.shape[0]; ++i) {
    numbers[i] = whole_label(read_number(&labels.values[i * labels.type.width], labels.type), label_file->native());
  }
  return ImageArray{.name = *image_file,
                    .height = height,
                    .width = width,
                    .stride = {.image = is_sane_size(width, height) ? height * width : 0, .row = width, .pixel = 1},
                    .blocks = {{images.mapped, std::to_address(images.values.begin()), images.shape[0]}},
                    .labels = std::move(numbers)};
}

}  // namespace

std::optional<Collection> read_idx(const Path& path, const Reading& reading, bool usual_names_only) {
  const bool is_folder = std::filesystem::is_directory(path);
  const std::string name = path.filename();
  const std::smatch given = idx_name(name);
  if (!is_folder && given.empty()) return std::nullopt;
  auto sets = idx_sets(is_folder ? path : path.has_parent_path() ? path.parent_path() : ".");
  if (!is_folder || usual_names_only)
    std::erase_if(sets, [&](const auto& set) { return set.first != (is_folder ? "" : given.str(1)); });
  if (sets.empty()) return std::nullopt;
  const IdxSet& set = sets.begin()->second;
  if (sets.size() > 1) {
    throw InputError(
        fmt::format("{} holds several data sets, such as {}* and {}*", path.string(), set.prefix, sets.rbegin()->first),
        "name a file of one, such as " + set.files.rbegin()->second.string());
  }
  auto train = read_idx_split(set, {"train"});
  auto test = read_idx_split(set, {"t10k", "test"});
  if (!test) test = read_idx_split(set, {"val"});
  if (!train && reading.is_test_set) train.swap(test);
  if (!train) refuse(set.folder / (set.prefix + "train-images-idx3-ubyte"), "is missing, both plain and as .gz");
  Collection collection = collect_arrays("IDX files", std::move(*train), std::move(test));
  if (set.prefix.starts_with("emnist")) {
    collection.notes.warn(
        "EMNIST stores its images with rows and columns swapped, and they are used as they are stored",
        "transpose your own images before you predict for them");
  }
  return collection;
}

}  // namespace gputrain::images
