#include "gputrain/images/subset.h"

#include <fmt/ranges.h>
#include <numeric>

#include "gputrain/core/log.h"
#include "gputrain/core/random.h"
#include "gputrain/formats/checksum.h"

namespace gputrain::images {

namespace {

class Subset : public ImageSource {
 public:
  Subset(std::shared_ptr<const ImageSource> source, std::vector<std::int64_t> indices)
      : source_(std::move(source)), indices_(std::move(indices)) {}

  std::int64_t size() const override { return std::ssize(indices_); }
  std::int64_t label(std::int64_t index) const override { return source_->label(indices_[index]); }

  Cutout read(std::int64_t index, const ChooseWindow& choose, Workspace& workspace) const override {
    return source_->read(indices_[index], choose, workspace);
  }

  std::string fingerprint() const override {
    formats::Checksum checksum;
    checksum.add(source_->fingerprint());
    checksum.add({reinterpret_cast<const char*>(indices_.data()), indices_.size() * sizeof(std::int64_t)});
    return checksum.hex();
  }

 private:
  std::shared_ptr<const ImageSource> source_;
  std::vector<std::int64_t> indices_;
};

class Relabelled : public ImageSource {
 public:
  Relabelled(std::shared_ptr<const ImageSource> source, std::vector<std::int64_t> labels)
      : source_(std::move(source)), labels_(std::move(labels)) {}

  std::int64_t size() const override { return source_->size(); }
  std::int64_t label(std::int64_t index) const override { return labels_[source_->label(index)]; }
  bool is_photograph(std::int64_t index) const override { return source_->is_photograph(index); }
  std::string_view file_name(std::int64_t index) const override { return source_->file_name(index); }

  Cutout read(std::int64_t index, const ChooseWindow& choose, Workspace& workspace) const override {
    return source_->read(index, choose, workspace);
  }

  std::string fingerprint() const override {
    return formats::checksum_of(fmt::format("{} as {}", source_->fingerprint(), fmt::join(labels_, " ")));
  }

 private:
  std::shared_ptr<const ImageSource> source_;
  std::vector<std::int64_t> labels_;
};

}  // namespace

std::shared_ptr<const ImageSource> relabelled(std::shared_ptr<const ImageSource> source,
                                              std::vector<std::int64_t> labels) {
  return std::make_shared<Relabelled>(std::move(source), std::move(labels));
}

std::shared_ptr<const ImageSource> without_corrupt(const std::shared_ptr<const ImageSource>& source) {
  Workspace workspace;
  std::vector<std::int64_t> sound;
  for (std::int64_t index = 0; index < source->size(); ++index) {
    try {
      source->read(index, whole_image, workspace);
      sound.push_back(index);
    } catch (const InputError& error) {
      core::log_warning(std::string("skipping: ") + error.what());
    }
  }
  if (sound.empty()) throw InputError("every image to evaluate is corrupt", "copy the data again");
  return std::ssize(sound) == source->size() ? source : std::make_shared<Subset>(source, std::move(sound));
}

void hold_out(Collection& collection, double share, std::uint64_t seed) {
  const std::shared_ptr<const ImageSource> all = collection.train;
  const std::int64_t count = all->size();
  if (count < 2) throw InputError("one image cannot be split into training and validation", "add more images");
  const auto held = std::clamp<std::int64_t>(std::llround(share * static_cast<double>(count)), 1, count - 1);

  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  core::Random random(core::derive_seed(seed, core::Stream::split, {}));
  for (std::int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
  std::ranges::stable_sort(order, {}, [&](std::int64_t index) { return all->label(index); });

  // Evenly spaced picks from a list in the order of the classes.
  std::vector<std::int64_t> train;
  std::vector<std::int64_t> validation;
  for (std::int64_t i = 0; i < count; ++i) {
    ((i + 1) * held / count > i * held / count ? validation : train).push_back(order[i]);
  }
  std::ranges::sort(train);
  std::ranges::sort(validation);
  collection.train = std::make_shared<Subset>(all, std::move(train));
  collection.validation = std::make_shared<Subset>(all, std::move(validation));
  collection.validation_is_array = collection.width > 0;
}

}  // namespace gputrain::images
