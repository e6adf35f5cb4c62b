#include <fmt/format.h>

#include "command.h"
#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/datasets/shards.h"

namespace gputrain::app {

namespace {

int pack(cli::Arguments& arguments, const Environment& /*environment*/) {
  const std::vector<std::string>& folders = arguments.rest();
  if (folders.size() != 2) {
    throw InputError("pack takes a folder of images and a new folder for the shards", "see `gputrain pack --help`");
  }
  const std::int64_t shard_bytes = arguments.integer("shard-mb", 1, 1'000'000).value() * 1'000'000;
  const datasets::ImageList list = datasets::list_images(folders[0]);
  const std::int64_t shards = datasets::pack_shards(list, folders[1], shard_bytes);
  fmt::print("packed {} into {} in {}\n", core::counted(std::ssize(list.images), "image"),
             core::counted(shards, "shard"), folders[1]);
  return 0;
}

}  // namespace

Subcommand pack_command() {
  return {{.command = "gputrain pack",
           .synopsis = "[--shard-mb N] FOLDER SHARDS",
           .summary = "Pack a folder of images into a few tar files, which --data reads in place.\n"
                      "FOLDER stays as it is. Tables of labels are copied, and other files are left out.",
           .options = {{"shard-mb", "N", "the size of a shard, in MB", "1000"}},
           .examples = {"gputrain pack photos /scratch/$USER/photos-shards"},
           .rest = cli::Usage::Rest::words},
          pack};
}

}  // namespace gputrain::app
