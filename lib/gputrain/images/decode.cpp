#include <fmt/format.h>

#include "gputrain/datasets/image_list.h"
#include "gputrain/images/decoders.h"

namespace gputrain::images {

Cutout decode_image(std::string_view file, const ChooseWindow& choose, Workspace& workspace) {
  workspace.stored = {};
  const std::string_view format = datasets::image_format(file);
  if (format == "JPEG") return decode_jpeg(file, choose, workspace.bytes);
  if (format.empty()) {
    throw std::runtime_error(file.empty() ? "it is empty"
                             : file.starts_with("version https://git-lfs")
                                 ? "it is a Git LFS pointer, which `git lfs pull` replaces"
                                 : fmt::format("it is none of {}", kReadFormats));
  }
  if (!datasets::is_read_format(format))
    throw std::runtime_error(fmt::format("it is {}, which gputrain does not read", format));
  try {
    const Raster raster = format == "PNG"    ? decode_png(file, workspace)
                          : format == "GIF"  ? decode_gif(file, workspace)
                          : format == "TIFF" ? decode_tiff(file, workspace)
                                             : decode_with_leptonica(file, format, workspace);
    return {raster, choose(raster.width, raster.height)};
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("{} (it is {})", error.what(), format));
  }
}

}  // namespace gputrain::images
