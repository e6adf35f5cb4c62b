#include <catch2/catch_test_macros.hpp>

#include "gputrain/formats/classifier_description.h"
#include "gputrain/formats/safetensors.h"
#include "gputrain/formats/weight_format.h"
#include "support/mutation.h"

TEST_CASE("a damaged description or index of shards gives a result or an input error", "[mutation]") {
  using namespace gputrain;
  testing::check_mutations("formats/weights", [](const Path& folder) {
    formats::find_description({{"gputrain.classifier", core::read_file(folder / "description.json")}}, "f");
    const std::string index = core::read_file(folder / "model.safetensors.index.json");
    formats::weight_format(index, "f");
    formats::parse_shard_index(index, "f");
  });
}
