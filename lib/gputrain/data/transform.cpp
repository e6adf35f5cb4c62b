#include "gputrain/data/transform.h"

#include <cstring>

#include "gputrain/data/resample.h"

namespace gputrain::data {

namespace {

/// Python's `round`, which torchvision uses: halves go to the even side.
int rounded(double value) { return static_cast<int>(std::lrint(value)); }

Span centred(int source, std::int64_t resized, int count) {
  const double step = static_cast<double>(source) / static_cast<double>(resized);
  return {rounded(static_cast<double>(resized - count) / 2) * step, step, count, 0, source};
}

/// torchvision's Resize of the shorter side, then CenterCrop.
Window centre_crop(const Transform& to, int width, int height) {
  if (!to.trim && width == to.width && height == to.height) {
    return {{0, 1, width, 0, width}, {0, 1, height, 0, height}};
  }
  if (to.width != to.height) {
    const double scale = std::max(static_cast<double>(to.width) / width, static_cast<double>(to.height) / height);
    return {centred(width, rounded(width * scale), to.width), centred(height, rounded(height * scale), to.height)};
  }
  const std::int64_t side = to.trim ? rounded(to.width / 0.875) : to.width;
  const int shorter = std::min(width, height);
  return {centred(width, side * width / shorter, to.width), centred(height, side * height / shorter, to.height)};
}

Span part(std::int64_t begin, int length, int count) {
  const int low = static_cast<int>(begin);
  return {static_cast<double>(low), static_cast<double>(length) / count, count, low, low + length};
}

/// torchvision's RandomResizedCrop with its default ranges.
Window resized_crop(const Transform& to, int width, int height, core::Random& random) {
  constexpr double kWidest = 4.0 / 3;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = random.uniform(0.08, 1) * width * height;
    const double ratio = std::exp(random.uniform(-std::log(kWidest), std::log(kWidest)));
    const int across = rounded(std::sqrt(area * ratio));
    const int down = rounded(std::sqrt(area / ratio));
    if (across < 1 || across > width || down < 1 || down > height) continue;
    const std::int64_t top = random.below(height - down + 1);
    return {part(random.below(width - across + 1), across, to.width), part(top, down, to.height)};
  }
  const int across = std::min(width, rounded(height * kWidest));
  const int down = std::min(height, rounded(width * kWidest));
  return {part((width - across) / 2, across, to.width), part((height - down) / 2, down, to.height)};
}

Cutout read_window(const Transform& to, const ImageSource& source, std::int64_t index, core::Random& random,
                   Workspace& workspace) {
  const auto choose = [&](int across, int down) {
    return to.augment == Augment::resized_crop ? resized_crop(to, across, down, random) : centre_crop(to, across, down);
  };
  return source.read(index, choose, workspace);
}

/// What is drawn for an image once it has its size.
struct Jitter {
  Jitter(const Transform& to, core::Random& random) {
    // As if it were padded with black by an eighth of the side, and cropped to the old size.
    const auto draw = [&](int side) {
      const int padding = (side + 4) / 8;
      return random.below(2 * padding + 1) - padding;
    };
    if (to.augment == Augment::crop) {
      down = draw(to.height);
      across = draw(to.width);
    }
    flips = to.augment != Augment::none && random.below(2) == 1;
  }

  std::ptrdiff_t down = 0;
  std::ptrdiff_t across = 0;
  bool flips = false;
};

template <typename Value>
void padded_crop(const Transform& to, const Jitter& jitter, Value* image) {
  const std::ptrdiff_t stride = to.width * to.channels;
  const std::ptrdiff_t across = jitter.across * to.channels;
  const std::ptrdiff_t shift = jitter.down * stride + across;
  std::memmove(image + std::max(-shift, 0L), image + std::max(shift, 0L),
               (stride * to.height - std::abs(shift)) * sizeof(Value));
  for (int y = 0; y < to.height; ++y) {
    Value* row = image + y * stride;
    if (y + jitter.down < 0 || y + jitter.down >= to.height) {
      std::fill_n(row, stride, Value{0});
    } else {
      std::fill_n(across < 0 ? row : row + stride - across, std::abs(across), Value{0});
    }
  }
}

template <int kChannels, typename Value>
void flip(const Transform& to, Value* image) {
  for (int y = 0; y < to.height; ++y, image += to.width * kChannels) {
    for (Value *left = image, *right = image + (to.width - 1) * kChannels; left < right;
         left += kChannels, right -= kChannels) {
      std::array<Value, kChannels> pixel;
      std::memcpy(pixel.data(), left, sizeof pixel);
      std::memcpy(left, right, sizeof pixel);
      std::memcpy(right, pixel.data(), sizeof pixel);
    }
  }
}

template <typename Value>
void crop_and_flip(const Transform& to, const Jitter& jitter, Value* image) {
  if (to.augment == Augment::crop) padded_crop(to, jitter, image);
  if (jitter.flips) (to.channels == 1 ? flip<1, Value> : flip<3, Value>)(to, image);
}

AxisMap map_of(const Span& span, std::ptrdiff_t shift, bool flips) {
  // Result pixel i is pixel `start + direction * i` of the resized image.
  const auto start = static_cast<int>(flips ? span.count - 1 + shift : shift);
  const double first = flips ? start - span.count + 1 : -start;
  return {span.centre(start) - 0.5, flips ? -span.step : span.step, 1.0 * span.low, span.high - 1.0, first,
          first + span.count};
}

/// Grey is repeated, and colour is weighed.
void change_channels(const std::vector<float>& from, int channels, float* to) {
  if (channels == 3) {
    for (const float grey : from) to = std::fill_n(to, 3, grey);
  } else {
    for (std::size_t i = 0; i < from.size(); i += 3) {
      *to++ = kLuma[0] * from[i] + kLuma[1] * from[i + 1] + kLuma[2] * from[i + 2];
    }
  }
}

template <std::size_t kChannels>
void normalize(std::size_t pixels, float* image) {
  static const ChannelStatistics kImagenet = imagenet_statistics(kChannels);
  // A run of whole pixels that is also whole vectors.
  constexpr std::size_t kRun = 12;
  std::array<float, kRun> shift{};
  std::array<float, kRun> scale{};
  for (std::size_t i = 0; i < kRun; ++i) {
    shift[i] = kImagenet.mean[i % kChannels];
    scale[i] = 1 / kImagenet.deviation[i % kChannels];
  }
  std::size_t left = pixels * kChannels;
  for (; left >= kRun; left -= kRun, image += kRun) {
#pragma GCC unroll 3
    for (std::size_t i = 0; i < kRun; ++i) image[i] = (image[i] - shift[i]) * scale[i];
  }
  for (std::size_t i = 0; i < left; ++i) image[i] = (image[i] - shift[i]) * scale[i];
}

}  // namespace

ChannelStatistics imagenet_statistics(int channels) {
  if (channels == 1) return {{0.449F}, {0.226F}};
  return {{0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};
}

void Transform::apply(const ImageSource& source, std::int64_t index, core::Random random, Workspace& workspace,
                      float* result) const {
  const Cutout cutout = read_window(*this, source, index, random, workspace);
  const std::size_t pixels = static_cast<std::size_t>(height) * width;
  if (cutout.raster.channels == channels) {
    resample(cutout, result);
  } else {
    std::vector<float> other(pixels * cutout.raster.channels);
    resample(cutout, other.data());
    change_channels(other, channels, result);
  }
  crop_and_flip(*this, Jitter(*this, random), result);
  if (imagenet) (channels == 1 ? normalize<1> : normalize<3>)(pixels, result);
}

void Transform::apply(const ImageSource& source, std::int64_t index, core::Random random, Workspace& workspace,
                      std::uint8_t* result) const {
  const Cutout cutout = read_window(*this, source, index, random, workspace);
  resample(cutout, result);
  // From the end, so that no grey value is overwritten before it has been repeated.
  for (std::ptrdiff_t i = cutout.raster.channels < channels ? std::ptrdiff_t{height} * width : 0; i-- > 0;) {
    const std::uint8_t grey = result[i];
    std::fill_n(result + 3 * i, 3, grey);
  }
  crop_and_flip(*this, Jitter(*this, random), result);
}

Transform::Plan Transform::plan(const ImageSource& source, std::int64_t index, core::Random random,
                                Workspace& workspace) const {
  const auto [raster, window] = read_window(*this, source, index, random, workspace);
  const Jitter jitter(*this, random);
  return {raster, map_of(window.y, jitter.down, false), map_of(window.x, jitter.across, jitter.flips)};
}

}  // namespace gputrain::data
