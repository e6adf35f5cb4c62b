#include <png.h>

#include "gputrain/images/decoders.h"

namespace gputrain::images {

namespace {

/// Deflate shrinks by 1032 at most, and a pixel takes a bit at least.
constexpr std::int64_t kMaxPngPixelsAByte = 1032 * 8;

[[noreturn]] void fail(png_structp /*png*/, png_const_charp message) { throw std::runtime_error(message); }

void read_bytes(png_structp png, png_bytep to, std::size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) throw std::runtime_error("it is truncated");
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), count));
}

struct Decoder {
  // The warnings are about colour profiles and the like, which are not used.
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(png);

  ~Decoder() { png_destroy_read_struct(&png, &info, nullptr); }
};

}  // namespace

Raster decode_png(std::string_view file, Workspace& workspace) {
  std::vector<std::uint8_t>& pixels = workspace.bytes;
  const Decoder decoder;
  png_structp png = decoder.png;
  if (decoder.info == nullptr) throw std::bad_alloc();
  std::string_view rest = file;
  png_set_read_fn(png, &rest, read_bytes);
  // Skips every chunk that pixels do not depend on, compressed text among them.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_read_info(png, decoder.info);
  const auto width = static_cast<int>(png_get_image_width(png, decoder.info));
  const auto height = static_cast<int>(png_get_image_height(png, decoder.info));
  check_dimensions(width, height, kMaxPngPixelsAByte * std::ssize(file));

  if (png_get_bit_depth(png, decoder.info) == 16) workspace.stored.kind = StoredPixels::Kind::words;
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_strip_alpha(png);
  png_set_interlace_handling(png);
  png_read_update_info(png, decoder.info);
  const std::size_t stride = png_get_rowbytes(png, decoder.info);
  if (pixels.size() < stride * height) pixels.resize(stride * height);
  std::vector<png_bytep> rows(height);
  for (int y = 0; y < height; ++y) rows[y] = &pixels[y * stride];
  png_read_image(png, rows.data());
  return {pixels.data(), width, height, png_get_channels(png, decoder.info)};
}

}  // namespace gputrain::images
