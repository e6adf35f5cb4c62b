#include <leptonica/allheaders.h>
#include <memory>
#include <mutex>

#include "gputrain/core/text.h"
#include "gputrain/images/decoders.h"

namespace gputrain::images {

namespace {

thread_local std::string first_complaint;

using OwnedPix = std::unique_ptr<PIX, void (*)(PIX*)>;

OwnedPix owned(PIX* image) {
  if (image == nullptr) {
    const std::string_view reason = core::trim(std::string_view(first_complaint).substr(first_complaint.find(':') + 1));
    throw std::runtime_error(reason.empty() ? "it is damaged" : std::string(reason));
  }
  return {image, [](PIX* own) { pixDestroy(&own); }};
}

/// Before any memory is taken for the pixels.
void check_header(std::string_view file, std::string_view format) {
  const auto* bytes = reinterpret_cast<const l_uint8*>(file.data());
  if (format == "WebP" || format == "PNM") {
    l_int32 width = 0;
    l_int32 height = 0;
    if (pixReadHeaderMem(bytes, file.size(), nullptr, &width, &height, nullptr, nullptr, nullptr) != 0) {
      throw std::runtime_error("its header is damaged");
    }
    // A flat WebP of any size takes a few dozen bytes.
    check_dimensions(width, height, format == "PNM" ? std::ssize(file) : kMaxPixels);
  }
}

}  // namespace

Raster decode_with_leptonica(std::string_view file, std::string_view format, Workspace& workspace) {
  static std::once_flag once;
  std::call_once(once, [] {
    leptSetStderrHandler([](const char* message) {
      if (first_complaint.empty() && std::string_view(message).starts_with("Error")) first_complaint = message;
    });
  });
  first_complaint.clear();
  check_header(file, format);
  const auto read = format == "BMP" ? pixReadMemBmp : format == "PNM" ? pixReadMemPnm : pixReadMemWebP;
  const OwnedPix stored = owned(read(reinterpret_cast<const l_uint8*>(file.data()), file.size()));
  // Leptonica gives the part of a truncated file that it could read.
  if (!first_complaint.empty()) owned(nullptr);
  const int width = pixGetWidth(stored.get());
  const int height = pixGetHeight(stored.get());
  check_dimensions(width, height, kMaxPixels);
  const bool is_deep = pixGetDepth(stored.get()) == 16;
  if (is_deep && format == "BMP") throw std::runtime_error("it has 16 bits a pixel, which gputrain does not read");
  if (is_deep) workspace.stored.kind = StoredPixels::Kind::words;

  const OwnedPix colour = owned(pixConvertTo32(stored.get()));
  workspace.bytes.resize(std::size_t{3} * width * height);
  std::uint8_t* to = workspace.bytes.data();
  for (std::ptrdiff_t y = 0; y < height; ++y) {
    const l_uint32* row = pixGetData(colour.get()) + y * pixGetWpl(colour.get());
    for (int x = 0; x < width; ++x) {
      for (const int shift : {L_RED_SHIFT, L_GREEN_SHIFT, L_BLUE_SHIFT}) *to++ = row[x] >> shift;
    }
  }
  return {workspace.bytes.data(), width, height, 3};
}

}  // namespace gputrain::images
