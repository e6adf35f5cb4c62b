#include "image_thumbnails.h"

#include "gputrain/core/error.h"

namespace gputrain::app {

namespace {

constexpr std::int64_t kThumbnails = 8;
constexpr std::int64_t kThumbnailSide = 6;
constexpr std::int64_t kThumbnailValues = kThumbnailSide * kThumbnailSide;
/// They are stored as whole thousandths.
constexpr double kThumbnailScale = 1000;
/// On a GPU a pixel may differ by half of 1/255, and ImageNet's normalisation enlarges that over four times.
constexpr double kUnitTolerance = 3;
constexpr double kImagenetTolerance = 10;

torch::Tensor shrunk(const torch::Tensor& images) {
  const torch::Tensor grey = images.to(torch::kFloat32).mean(1, true);
  return torch::adaptive_avg_pool2d(grey, {kThumbnailSide, kThumbnailSide}).flatten(1) * kThumbnailScale;
}

}  // namespace

Thumbnails thumbnails_of(const Dataset& images) {
  Thumbnails thumbnails;
  const std::int64_t count = std::min(kThumbnails, images.size());
  for (std::int64_t i = 0; i < count; ++i) {
    const Sample sample{.index = i * images.size() / count};
    try {
      const torch::Tensor values = shrunk(images.load({&sample, 1})[0]).round().to(torch::kInt32).contiguous();
      thumbnails.emplace_back(values.data_ptr<int>(), values.data_ptr<int>() + values.numel());
    } catch (const InputError&) {
      continue;  // validation names a corrupt image, and a run without validation has no need of it
    }
  }
  return thumbnails;
}

ThumbnailSearch::ThumbnailSearch(const Thumbnails& wanted, const std::string& normalize, torch::Device device)
    : tolerance_(normalize == "imagenet" ? kImagenetTolerance : kUnitTolerance) {
  std::vector<float> values;
  for (const std::vector<int>& thumbnail : wanted) {
    if (std::ssize(thumbnail) == kThumbnailValues) values.insert(values.end(), thumbnail.begin(), thumbnail.end());
  }
  const std::int64_t count = std::ssize(values) / kThumbnailValues;
  wanted_ = torch::tensor(values).view({count, 1, kThumbnailValues}).to(device);
  matches_ = torch::zeros({count}, torch::device(device));
}

void ThumbnailSearch::look_at(const torch::Tensor& images) {
  if (matches_.numel() > 0) matches_.add_(((wanted_ - shrunk(images)).abs().amax(2) <= tolerance_).sum(1));
}

bool ThumbnailSearch::found_most() const {
  return 2 * matches_.cpu().count_nonzero().item<std::int64_t>() > matches_.numel();
}

}  // namespace gputrain::app
