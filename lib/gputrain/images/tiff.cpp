#include <array>
#include <cstdio>
#include <cstring>
#include <fmt/format.h>
#include <memory>
#include <tiffio.h>

#include "gputrain/images/decoders.h"

namespace gputrain::images {

namespace {

/// Fax and Zstandard compression can shrink a blank page this much.
constexpr std::int64_t kMaxTiffPixelsAByte = 32'768;
constexpr std::int64_t kMaxTiffBlock = std::int64_t{1} << 30;

/// A TIFF file in memory.
class TiffFile {
 public:
  explicit TiffFile(std::string_view bytes) : bytes_(bytes) {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(TIFFOpenOptionsAlloc(),
                                                                               TIFFOpenOptionsFree);
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), kMaxTiffBlock);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), note_error, this);
    TIFFOpenOptionsSetWarningHandlerExtR(
        options.get(), [](TIFF*, void*, const char*, const char*, va_list) { return 1; }, nullptr);
    tiff_.reset(TIFFClientOpenExt(
        "", "rm", this, read, [](thandle_t, void*, tmsize_t) { return tmsize_t{0}; }, seek, [](thandle_t) { return 0; },
        [](thandle_t self) { return toff_t{static_cast<TiffFile*>(self)->bytes_.size()}; }, nullptr, nullptr,
        options.get()));
    require(tiff_ != nullptr);
  }
  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;

  TIFF* get() const { return tiff_.get(); }
  void require(bool holds) const {
    if (!holds) throw std::runtime_error(error_.empty() ? "it is damaged" : error_);
  }

  template <typename Value>
  std::int64_t field(std::uint32_t tag) const {
    Value value = 0;
    TIFFGetFieldDefaulted(get(), tag, &value);
    return value;
  }

 private:
  static int note_error(TIFF* /*tiff*/, void* self, const char* /*module*/, const char* format, va_list values) {
    std::array<char, 200> text{};
    std::vsnprintf(text.data(), text.size(), format, values);
    static_cast<TiffFile*>(self)->error_ = text.data();
    return 1;
  }

  static tmsize_t read(thandle_t handle, void* to, tmsize_t count) {
    auto& self = *static_cast<TiffFile*>(handle);
    const std::size_t copied =
        self.at_ < self.bytes_.size() ? self.bytes_.copy(static_cast<char*>(to), count, self.at_) : 0;
    self.at_ += copied;
    return static_cast<tmsize_t>(copied);
  }

  static toff_t seek(thandle_t handle, toff_t offset, int from) {
    auto& self = *static_cast<TiffFile*>(handle);
    return self.at_ = offset + (from == SEEK_CUR ? self.at_ : from == SEEK_END ? self.bytes_.size() : 0);
  }

  std::string_view bytes_;
  toff_t at_ = 0;
  std::string error_;
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFClose};
};

template <typename Sample>
std::uint8_t byte_of(const char* at, StoredPixels& stored) {
  Sample sample;
  std::memcpy(&sample, at, sizeof sample);
  if constexpr (std::is_floating_point_v<Sample>) {
    stored.include(sample);
    return sample > 0 ? static_cast<std::uint8_t>(std::lround(std::min<Sample>(sample, 1) * 255)) : 0;
  } else {
    return sample >> (8 * (sizeof sample - 1));
  }
}

/// Grey and RGB samples as they are stored. libtiff's own conversion reads no floats, and darkens transparent pixels.
template <typename Sample>
void read_samples(const TiffFile& file, const Raster& raster, Workspace& workspace) {
  TIFF* tiff = file.get();
  const bool is_tiled = TIFFIsTiled(tiff) != 0;
  const bool has_planes = file.field<std::uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
  const std::int64_t step = sizeof(Sample) * (has_planes ? 1 : file.field<std::uint16_t>(TIFFTAG_SAMPLESPERPIXEL));
  const std::int64_t across = is_tiled ? file.field<std::uint32_t>(TIFFTAG_TILEWIDTH) : raster.width;
  const std::int64_t down =
      is_tiled ? file.field<std::uint32_t>(TIFFTAG_TILELENGTH)
               : std::min<std::int64_t>(file.field<std::uint32_t>(TIFFTAG_ROWSPERSTRIP), raster.height);
  file.require(is_sane_size(across, down) && across * down * step <= kMaxTiffBlock);
  const auto block = std::make_unique_for_overwrite<char[]>(across * down * step);
  for (std::int64_t top = 0; top < raster.height; top += down) {
    const std::int64_t rows = std::min(down, raster.height - top);
    for (std::int64_t left = 0; left < raster.width; left += across) {
      for (int channel = 0; channel < raster.channels; ++channel) {
        const std::int64_t size = rows * across * step;
        if (channel == 0 || has_planes) {
          file.require(size ==
                       (is_tiled
                            ? TIFFReadEncodedTile(tiff, TIFFComputeTile(tiff, left, top, 0, channel), block.get(), size)
                            : TIFFReadEncodedStrip(tiff, TIFFComputeStrip(tiff, top, channel), block.get(), size)));
        }
        for (std::int64_t y = 0; y < rows; ++y) {
          const char* from = block.get() + y * across * step + (has_planes ? 0 : channel * sizeof(Sample));
          std::uint8_t* to = &workspace.bytes[((top + y) * raster.width + left) * raster.channels + channel];
          for (std::int64_t x = 0; x < std::min(across, raster.width - left); ++x) {
            to[x * raster.channels] = byte_of<Sample>(from + x * step, workspace.stored);
          }
        }
      }
    }
  }
}

/// Palettes, CMYK, YCbCr, and fewer than eight bits.
void read_converted(const TiffFile& file, const Raster& raster, Workspace& workspace) {
  const std::size_t count = static_cast<std::size_t>(raster.width) * raster.height;
  const auto pixels = std::make_unique_for_overwrite<std::uint32_t[]>(count);
  const auto as_stored = static_cast<int>(file.field<std::uint16_t>(TIFFTAG_ORIENTATION));
  file.require(TIFFReadRGBAImageOriented(file.get(), raster.width, raster.height, pixels.get(), as_stored, 1) != 0);
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t channel = 0; channel < 3; ++channel) workspace.bytes[3 * i + channel] = pixels[i] >> (8 * channel);
  }
}

}  // namespace

Raster decode_tiff(std::string_view bytes, Workspace& workspace) {
  const TiffFile file(bytes);
  const std::int64_t width = file.field<std::uint32_t>(TIFFTAG_IMAGEWIDTH);
  const std::int64_t height = file.field<std::uint32_t>(TIFFTAG_IMAGELENGTH);
  check_dimensions(width, height, kMaxTiffPixelsAByte * std::ssize(bytes));
  const std::int64_t bits = file.field<std::uint16_t>(TIFFTAG_BITSPERSAMPLE);
  const std::int64_t samples = file.field<std::uint16_t>(TIFFTAG_SAMPLESPERPIXEL);
  const std::int64_t format = file.field<std::uint16_t>(TIFFTAG_SAMPLEFORMAT);
  const std::int64_t colours = file.field<std::uint16_t>(TIFFTAG_PHOTOMETRIC);
  const bool is_grey = colours == PHOTOMETRIC_MINISBLACK;
  if (samples > 4 || (is_grey && samples == 4)) {
    throw std::runtime_error(fmt::format("it has {} bands, and gputrain reads grey and colour images", samples));
  }
  const bool is_plain = is_grey || (colours == PHOTOMETRIC_RGB && samples >= 3);
  const bool is_float = format == SAMPLEFORMAT_IEEEFP;
  if (is_float ? !is_plain || (bits != 32 && bits != 64) : format == SAMPLEFORMAT_INT || bits > 16) {
    throw std::runtime_error(fmt::format("its {}-bit samples are of a type that gputrain does not read", bits));
  }
  Raster raster{nullptr, static_cast<int>(width), static_cast<int>(height),
                is_grey && bits % 8 == 0 && samples < 3 ? 1 : 3};
  workspace.bytes.resize(width * height * raster.channels);
  workspace.stored.kind = is_float     ? StoredPixels::Kind::floats
                          : bits == 16 ? StoredPixels::Kind::words
                                       : StoredPixels::Kind::bytes;
  workspace.stored.has_more_pages = TIFFLastDirectory(file.get()) == 0;
  const auto read = !is_plain || bits % 8 != 0 ? read_converted
                    : bits == 8                ? read_samples<std::uint8_t>
                    : bits == 16               ? read_samples<std::uint16_t>
                    : bits == 32               ? read_samples<float>
                                               : read_samples<double>;
  read(file, raster, workspace);
  raster.pixels = workspace.bytes.data();
  return raster;
}

}  // namespace gputrain::images
