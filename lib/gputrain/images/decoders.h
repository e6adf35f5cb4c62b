#pragma once

#include <stdexcept>

#include "gputrain/images/raster.h"

namespace gputrain::images {

// All give grey or RGB bytes, or throw std::runtime_error with the reason. The exception passes through
// the libraries' C frames, which have unwind tables on every 64-bit Linux.

inline constexpr const char* kReadFormats = "JPEG, PNG, BMP, WebP, TIFF, GIF, PGM and PPM";

/// In the format that the content shows.
Cutout decode_image(std::string_view file, const ChooseWindow& choose, Workspace& workspace);

/// Decodes only the window, and at a half, a quarter or an eighth of the size where that is still ample.
Cutout decode_jpeg(std::string_view file, const ChooseWindow& choose, std::vector<std::uint8_t>& pixels);

Raster decode_png(std::string_view file, Workspace& workspace);
/// The first page.
Raster decode_tiff(std::string_view bytes, Workspace& workspace);
/// The first frame.
Raster decode_gif(std::string_view file, Workspace& workspace);
/// BMP, WebP or PNM.
Raster decode_with_leptonica(std::string_view file, std::string_view format, Workspace& workspace);

/// `most_pixels` is what a file of this size could hold at its format's best compression.
inline void check_dimensions(std::int64_t width, std::int64_t height, std::int64_t most_pixels) {
  if (!is_sane_size(width, height) || width * height > most_pixels) {
    throw std::runtime_error("it claims the absurd size " + std::to_string(width) + "x" + std::to_string(height));
  }
}

}  // namespace gputrain::images
