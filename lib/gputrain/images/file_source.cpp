#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gputrain/core/system_error.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/image_list.h"
#include "gputrain/formats/checksum.h"
#include "gputrain/images/decoders.h"
#include "gputrain/images/formats.h"
#include "gputrain/images/labelling.h"
#include "gputrain/images/names.h"
#include "gputrain/images/strays.h"

namespace gputrain::images {

namespace {

constexpr std::int64_t kMaxFile = std::int64_t{1} << 30;
constexpr std::int64_t kFingerprintedFiles = 64;
/// Well below the usual limit of 1024 descriptors.
constexpr std::size_t kMaxOpenShards = 256;

/// Reads with `pread`: mapped pages would count as the process's memory, and grow with the data.
class Store {
 public:
  explicit Store(datasets::ImageList list) : list_(std::move(list)) {
    for (const std::string& shard : list_.shards) {
      if (open_shards_.size() < kMaxOpenShards) open_shards_.push_back(open(list_.root / shard));
    }
  }

  const datasets::ImageList& list() const { return list_; }

  std::string describe(const datasets::ImageFile& image) const {
    return image.shard < 0 ? path_of(image).string() : fmt::format("{} in {}", image.name, path_of(image).string());
  }

  std::string_view read(const datasets::ImageFile& image, std::vector<char>& buffer) const {
    const bool is_open = image.shard >= 0 && image.shard < std::ssize(open_shards_);
    const core::Descriptor own = is_open ? core::Descriptor() : open(path_of(image));
    const int fd = is_open ? open_shards_[image.shard].get() : own.get();
    struct stat facts{};
    if (image.shard < 0 && ::fstat(fd, &facts) != 0) throw core::system_error("read " + describe(image));
    const std::int64_t size = image.shard < 0 ? facts.st_size : image.size;
    if (size > kMaxFile) throw InputError(describe(image) + " is larger than 1 GiB", "shrink or remove it");
    if (std::ssize(buffer) < size) buffer.resize(size);
    std::int64_t done = 0;
    while (done < size) {
      const ssize_t count = ::pread(fd, &buffer[done], size - done, image.offset + done);
      if (count == 0) break;
      if (count < 0 && errno != EINTR) throw core::system_error("read " + describe(image));
      done += std::max<ssize_t>(count, 0);
    }
    return {buffer.data(), static_cast<std::size_t>(done)};
  }

 private:
  static core::Descriptor open(const Path& file) {
    core::Descriptor fd(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!fd) throw core::system_error("read " + file.string());
    return fd;
  }

  Path path_of(const datasets::ImageFile& image) const {
    return list_.root / (image.shard < 0 ? image.name : list_.shards[image.shard]);
  }

  datasets::ImageList list_;
  std::vector<core::Descriptor> open_shards_;
};

class FileSource : public ImageSource {
 public:
  FileSource(std::shared_ptr<const Store> store, std::vector<LabelledImage> images)
      : store_(std::move(store)), images_(std::move(images)) {}

  std::int64_t size() const override { return std::ssize(images_); }
  std::int64_t label(std::int64_t index) const override { return images_[index].label; }

  Cutout read(std::int64_t index, const ChooseWindow& choose, Workspace& workspace) const override {
    const std::string_view bytes = store_->read(file(index), workspace.file);
    try {
      return decode_image(bytes, choose, workspace);
    } catch (const std::runtime_error& error) {
      throw InputError(fmt::format("cannot decode {}: {}", store_->describe(file(index)), error.what()),
                       "replace or remove it, or skip such images with --skip-corrupt");
    }
  }

  bool is_photograph(std::int64_t index) const override {
    const std::string extension = core::lower_case(Path(file(index).name).extension().string());
    return extension == ".jpg" || extension == ".jpeg";
  }

  std::string_view file_name(std::int64_t index) const override { return base_name(file(index).name); }

  /// Leaves out the folders above a file, so that a move or `gputrain pack` changes nothing.
  std::string fingerprint() const override {
    formats::Checksum checksum;
    std::vector<char> buffer;
    for (std::int64_t index = 0; index < size(); ++index) {
      const std::string& name = file(index).name;
      checksum.add(fmt::format("/{}/{}", label(index), name.substr(name.rfind('/') + 1)));
      if (index % (1 + size() / kFingerprintedFiles) != 0) continue;
      try {
        checksum.add(store_->read(file(index), buffer));
      } catch (const InputError&) {
        checksum.add("unreadable");  // loading it names it, or skips it
      }
    }
    return checksum.hex();
  }

 private:
  const datasets::ImageFile& file(std::int64_t index) const { return store_->list().images[images_[index].index]; }

  std::shared_ptr<const Store> store_;
  std::vector<LabelledImage> images_;
};

}  // namespace

Collection read_image_files(datasets::ImageList list, const Reading& reading) {
  const auto store = std::make_shared<const Store>(std::move(list));
  Labelling found = label_images(store->list(), reading);
  warn_of_masks(store->list(), found);
  std::vector<char> buffer;
  // Known now, so the run need not get as far as that image to stop.
  for (const auto* images : {&found.train, &found.validation}) {
    for (const LabelledImage& image : *images) {
      const datasets::ImageFile& file = store->list().images[image.index];
      if (reading.skip_corrupt || datasets::is_decodable_name(file.name)) continue;
      const std::string_view format = datasets::image_format(store->read(file, buffer));
      if (datasets::is_read_format(format)) continue;
      throw InputError(fmt::format("{} is {}", store->describe(file), format.empty() ? "no image" : format),
                       fmt::format("convert such images to one of {}, or skip them with --skip-corrupt", kReadFormats));
    }
  }
  const std::int64_t shards = std::ssize(store->list().shards);
  Collection collection{.format = shards == 0 ? "image folder" : core::counted(shards, "tar shard"),
                        .train = std::make_shared<FileSource>(store, std::move(found.train)),
                        .classes = std::move(found.classes),
                        .has_table = !found.tables.empty(),
                        .notes = std::move(found.notes)};
  if (!found.validation.empty())
    collection.validation = std::make_shared<FileSource>(store, std::move(found.validation));
  return collection;
}

std::shared_ptr<const ImageSource> read_unlabelled_files(datasets::ImageList list) {
  std::vector<LabelledImage> images;
  images.reserve(list.images.size());
  for (std::int64_t index = 0; index < std::ssize(list.images); ++index) images.push_back({index, index});
  return std::make_shared<FileSource>(std::make_shared<const Store>(std::move(list)), std::move(images));
}

}  // namespace gputrain::images
