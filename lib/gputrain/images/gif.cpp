#include <gif_lib.h>
#include <memory>

#include "gputrain/images/decoders.h"

namespace gputrain::images {

namespace {

/// A code of 12 bits stands for 4096 pixels at most.
constexpr std::int64_t kMaxGifPixelsAByte = 4096;

int read_gif_bytes(GifFileType* gif, GifByteType* to, int count) {
  auto& rest = *static_cast<std::string_view*>(gif->UserData);
  const std::size_t copied = rest.copy(reinterpret_cast<char*>(to), count);
  rest.remove_prefix(copied);
  return static_cast<int>(copied);
}

[[noreturn]] void fail_gif(int code) {
  const char* reason = GifErrorString(code);
  throw std::runtime_error(reason == nullptr ? "it is damaged" : reason);
}

void go_to_first_frame(GifFileType* gif) {
  for (GifRecordType type = UNDEFINED_RECORD_TYPE; type != IMAGE_DESC_RECORD_TYPE;) {
    if (DGifGetRecordType(gif, &type) != GIF_OK || type == TERMINATE_RECORD_TYPE) fail_gif(gif->Error);
    GifByteType* block = nullptr;
    int code = 0;
    if (type == EXTENSION_RECORD_TYPE && DGifGetExtension(gif, &code, &block) != GIF_OK) fail_gif(gif->Error);
    while (block != nullptr) {
      if (DGifGetExtensionNext(gif, &block) != GIF_OK) fail_gif(gif->Error);
    }
  }
  if (DGifGetImageDesc(gif) != GIF_OK) fail_gif(gif->Error);
}

}  // namespace

Raster decode_gif(std::string_view file, Workspace& workspace) {
  std::string_view rest = file;
  int error = 0;
  const std::unique_ptr<GifFileType, void (*)(GifFileType*)> gif(DGifOpen(&rest, read_gif_bytes, &error),
                                                                 [](GifFileType* own) { DGifCloseFile(own, nullptr); });
  if (!gif) fail_gif(error);
  go_to_first_frame(gif.get());
  const GifImageDesc& frame = gif->Image;
  const int width = std::max(gif->SWidth, frame.Left + frame.Width);
  const int height = std::max(gif->SHeight, frame.Top + frame.Height);
  check_dimensions(width, height, kMaxGifPixelsAByte * std::ssize(file));
  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (palette == nullptr || frame.Width < 1 || frame.Height < 1)
    throw std::runtime_error("it has no colours or no pixels");

  workspace.bytes.assign(std::size_t{3} * width * height, 0);
  std::vector<GifPixelType> line(frame.Width);
  // The first row and the step of each pass.
  using Passes = std::vector<std::pair<int, int>>;
  for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (std::int64_t y = first; y < frame.Height; y += step) {
      if (DGifGetLine(gif.get(), line.data(), frame.Width) != GIF_OK) fail_gif(gif->Error);
      std::uint8_t* to = &workspace.bytes[3 * ((frame.Top + y) * width + frame.Left)];
      for (const GifPixelType index : line) {
        const GifColorType colour = index < palette->ColorCount ? palette->Colors[index] : GifColorType{};
        for (const GifByteType value : {colour.Red, colour.Green, colour.Blue}) *to++ = value;
      }
    }
  }
  return {workspace.bytes.data(), width, height, 3};
}

}  // namespace gputrain::images
