#include <array>
#include <cstdio>
#include <memory>

#include <jpeglib.h>
// It needs jpeglib.h first.
#include <jerror.h>

#include "gputrain/images/decoders.h"

namespace gputrain::images {

namespace {

constexpr int kMaxScans = 500;
/// A block of 8x8 pixels takes a bit at least, and twice that leaves room for arithmetic coding.
constexpr std::int64_t kMaxJpegPixelsAByte = 1024;
/// Scaled decoding averages boxes. It stays close to the true filter while that still has this much to do.
constexpr double kMinStep = 1.25;
/// Chroma is interpolated, so the edge of a cropped row is not exact.
constexpr int kMargin = 4;

[[noreturn]] void fail(j_common_ptr decoder) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  decoder->err->format_message(decoder, message.data());
  throw std::runtime_error(message.data());
}

/// libjpeg only warns of lost pixels, and paints them grey. Its other warnings are about harmless quirks.
void fail_on_loss(j_common_ptr decoder, int level) {
  const int code = decoder->err->msg_code;
  if (level < 0 &&
      (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
    fail(decoder);
  }
}

void limit_scans(j_common_ptr decoder) {
  if (reinterpret_cast<j_decompress_ptr>(decoder)->input_scan_number > kMaxScans) {
    throw std::runtime_error("it has more than 500 scans");
  }
}

Span shrunk(const Span& span, int factor) {
  return {span.begin / factor, span.step / factor, span.count, span.low / factor, (span.high + factor - 1) / factor};
}

/// The span in an image that starts at `origin`, and holds what the span reaches.
Span moved(const Span& span, int origin) {
  return {span.begin - origin, span.step, span.count, span.reach(0).first - origin,
          span.reach(span.count - 1).second - origin};
}

/// The values are inverted, as Photoshop writes them and Pillow expects them.
void cmyk_to_rgb(std::uint8_t* pixels, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const int black = pixels[4 * i + 3];
    for (std::size_t c = 0; c < 3; ++c) pixels[3 * i + c] = (pixels[4 * i + c] * black + 127) / 255;
  }
}

}  // namespace

Cutout decode_jpeg(std::string_view file, const ChooseWindow& choose, std::vector<std::uint8_t>& pixels) {
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = limit_scans};
  jpeg_decompress_struct decoder{.err = jpeg_std_error(&errors)};
  errors.error_exit = fail;
  errors.emit_message = fail_on_loss;
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> end(&decoder, jpeg_destroy_decompress);
  jpeg_create_decompress(&decoder);
  decoder.progress = &progress;
  jpeg_mem_src(&decoder, reinterpret_cast<const unsigned char*>(file.data()), file.size());
  jpeg_read_header(&decoder, TRUE);
  check_dimensions(decoder.image_width, decoder.image_height, kMaxJpegPixelsAByte * std::ssize(file));
  // Decoding stops below the window, so whether a cut was noticed would otherwise depend on the crop.
  if (file.substr(file.size() - decoder.src->bytes_in_buffer).rfind("\xff\xd9") == std::string_view::npos) {
    throw std::runtime_error("it is truncated");
  }

  Window window = choose(static_cast<int>(decoder.image_width), static_cast<int>(decoder.image_height));
  int factor = 1;
  while (factor < 8 && std::min(window.x.step, window.y.step) >= 2 * factor * kMinStep) factor *= 2;
  window = {shrunk(window.x, factor), shrunk(window.y, factor)};
  decoder.scale_denom = factor;
  jpeg_start_decompress(&decoder);
  const int channels = decoder.output_components;
  if (channels == 2 || channels > 4) throw std::runtime_error("it is neither grey, RGB nor CMYK");

  JDIMENSION left = std::max(window.x.reach(0).first - kMargin, 0);
  JDIMENSION width =
      std::min<JDIMENSION>(window.x.reach(window.x.count - 1).second + kMargin, decoder.output_width) - left;
  jpeg_crop_scanline(&decoder, &left, &width);
  const int top = window.y.reach(0).first;
  const int height = window.y.reach(window.y.count - 1).second - top;
  const std::size_t stride = std::size_t{width} * channels;
  if (pixels.size() < stride * height) pixels.resize(stride * height);
  std::vector<JSAMPROW> rows(height);
  for (int y = 0; y < height; ++y) rows[y] = &pixels[y * stride];
  if (top > 0) jpeg_skip_scanlines(&decoder, top);
  for (int y = 0; y < height;) {
    const JDIMENSION count = jpeg_read_scanlines(&decoder, &rows[y], height - y);
    if (count == 0) throw std::runtime_error("it is truncated");
    y += static_cast<int>(count);
  }
  if (channels == 4) cmyk_to_rgb(pixels.data(), std::size_t{width} * height);
  return {{pixels.data(), static_cast<int>(width), height, std::min(channels, 3)},
          {moved(window.x, static_cast<int>(left)), moved(window.y, top)}};
}

}  // namespace gputrain::images
