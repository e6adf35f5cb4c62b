#include "support/mutation.h"

#include <catch2/catch_test_macros.hpp>

#include "gputrain/data/transform.h"
#include "gputrain/formats/archive.h"
#include "gputrain/formats/torch_file.h"
#include "gputrain/images/collection.h"

namespace gputrain {
namespace {

using testing::check_mutations;

void read_images(const Path& folder) {
  const images::Collection collection = images::open_collection(folder, {});
  const data::Transform transform{.channels = 3, .height = 5, .width = 5, .augment = data::Augment::resized_crop};
  std::vector<float> image(75);
  data::Workspace workspace;
  for (const auto& source : {collection.train, collection.validation}) {
    if (source) source->fingerprint();
    for (std::int64_t index = 0; source && index < source->size(); ++index) {
      transform.apply(*source, index, core::Random(index), workspace, image.data());
      if (source->label(index) >= std::ssize(collection.classes)) throw std::logic_error("a label has no class");
    }
  }
}

TEST_CASE("damaged data sets give images or an input error", "[mutation]") {
  for (const char* fixture :
       {"formats/idx", "formats/cifar-binary", "formats/cifar-python", "formats/npy", "formats/images",
        "formats/more-images", "formats/npz", "formats/table", "formats/imagenet", "formats/webdataset", "shards-v1"}) {
    check_mutations(fixture, read_images);
  }
}

TEST_CASE("damaged state dicts give tensors or an input error", "[mutation]") {
  check_mutations("formats/torch", [](const Path& folder) {
    formats::read_torch_file(folder / "zip.pt");
    formats::read_torch_file(folder / "legacy.pt");
  });
}

TEST_CASE("a damaged archive gives files or an input error", "[mutation]") {
  check_mutations("formats/webdataset", [](const Path& folder) {
    const testing::Scratch scratch;
    formats::unpacked_size(folder / "train.tar");
    formats::unpack_archive(folder / "train.tar", scratch.path());
  });
}

}  // namespace
}  // namespace gputrain
