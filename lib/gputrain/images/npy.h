#pragma once

#include "gputrain/images/array_source.h"
#include "gputrain/images/numbers.h"

namespace gputrain::images {

/// The bytes of a .npy file, which may lie in a larger one.
struct NpyBytes {
  /// For messages.
  std::string name;
  std::shared_ptr<const core::MappedFile> file;
  std::string_view bytes;
};

ImageArray read_npy_images(const NpyBytes& images, const NpyBytes& labels);

/// The arrays in a .npz file, without ".npy".
std::vector<std::string> npz_members(const Path& file);
/// Those arrays in that order, unpacked once for all the ranks of a node.
std::vector<NpyBytes> unpack_npz(const Path& file, const std::vector<std::string>& members);

}  // namespace gputrain::images
