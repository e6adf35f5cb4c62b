#include <array>
#include <cstring>

#include "gputrain/core/random.h"
#include "gputrain/images/formats.h"

namespace gputrain::images {

namespace {

constexpr int kClasses = 10;
constexpr int kGeneratedSide = 28;
constexpr int kPlay = 4;
constexpr int kCanvas = kGeneratedSide + kPlay;

using Pattern = std::array<std::uint8_t, kCanvas * kCanvas>;

Pattern three_strokes(core::Random random) {
  Pattern pattern{};
  for (int stroke = 0; stroke < 3; ++stroke) {
    std::array<std::int64_t, 4> ends{};
    for (std::int64_t& end : ends) end = kPlay + random.below(kGeneratedSide - kPlay - 2);
    for (int step = 0; step <= kGeneratedSide; ++step) {
      const std::int64_t x = (ends[0] * step + ends[1] * (kGeneratedSide - step)) / kGeneratedSide;
      const std::int64_t y = (ends[2] * step + ends[3] * (kGeneratedSide - step)) / kGeneratedSide;
      for (int row = 0; row < 3; ++row) std::fill_n(&pattern[(y + row) * kCanvas + x], 3, 128);
    }
  }
  return pattern;
}

/// An image is its class's pattern, moved a little, under noise as strong as the pattern.
class GeneratedSource : public ImageSource {
 public:
  GeneratedSource(std::int64_t first, std::int64_t count) : first_(first), count_(count) {
    for (int label = 0; label < kClasses; ++label) patterns_[label] = three_strokes(core::Random(~label));
  }

  std::int64_t size() const override { return count_; }
  std::int64_t label(std::int64_t index) const override { return index % kClasses; }
  std::string fingerprint() const override { return "generated from " + std::to_string(first_); }

  Cutout read(std::int64_t index, const ChooseWindow& choose, Workspace& workspace) const override {
    core::Random random(first_ + index);
    const std::uint8_t* pattern = &patterns_[label(index)][random.below(kPlay + 1) * kCanvas];
    pattern += random.below(kPlay + 1);
    workspace.bytes.resize(kGeneratedSide * kGeneratedSide);
    std::uint8_t* pixels = workspace.bytes.data();
    for (int y = 0; y < kGeneratedSide; ++y)
      std::memcpy(pixels + y * kGeneratedSide, pattern + y * kCanvas, kGeneratedSide);
    for (int i = 0; i < kGeneratedSide * kGeneratedSide; i += sizeof(std::uint64_t)) {
      std::uint64_t eight = 0;
      std::memcpy(&eight, pixels + i, sizeof eight);
      eight |= random.next() & 0x7f7f7f7f7f7f7f7fU;
      std::memcpy(pixels + i, &eight, sizeof eight);
    }
    return {{pixels, kGeneratedSide, kGeneratedSide, 1}, choose(kGeneratedSide, kGeneratedSide)};
  }

 private:
  std::int64_t first_;
  std::int64_t count_;
  std::array<Pattern, kClasses> patterns_{};
};

}  // namespace

Collection generated_images() {
  Collection collection{.format = "generated set",
                        .train = std::make_shared<GeneratedSource>(0, 6000),
                        .validation = std::make_shared<GeneratedSource>(6000, 1000),
                        .channels = 1,
                        .height = kGeneratedSide,
                        .width = kGeneratedSide};
  for (int label = 0; label < kClasses; ++label) collection.classes.push_back(std::to_string(label));
  return collection;
}

}  // namespace gputrain::images
