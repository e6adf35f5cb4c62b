#pragma once

#include <optional>

#include "gputrain/core/mapped_file.h"
#include "gputrain/images/image_source.h"

namespace gputrain::images {

/// Images of one shape that lie in mapped files, which the ranks of a node share.
struct ImageArray {
  enum class Element { byte, float32, float64 };

  /// Consecutive images in one file.
  struct Block {
    std::shared_ptr<const core::MappedFile> file;
    const char* first = nullptr;
    std::int64_t count = 0;
  };

  /// The file that errors name.
  std::string name;
  std::int64_t channels = 1;
  std::int64_t height = 0;
  std::int64_t width = 0;
  Element element = Element::byte;
  /// In bytes, from one image, row, pixel and channel to the next.
  struct {
    std::int64_t image = 0;
    std::int64_t row = 0;
    std::int64_t pixel = 0;
    std::int64_t channel = 0;
  } stride;
  std::vector<Block> blocks;
  std::vector<std::int64_t> labels;
};

/// Checks that the parts fit each other. Without `classes`, the labels' numbers name them.
Collection collect_arrays(std::string format, ImageArray train, std::optional<ImageArray> validation,
                          std::vector<std::string> classes = {});

}  // namespace gputrain::images
