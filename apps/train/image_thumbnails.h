#pragma once

#include <string>
#include <vector>

#include "gputrain/data/dataset.h"

// A fingerprint knows data only while not one file changes. Thumbnails of a few of its images know it after that too.
namespace gputrain::app {

using Thumbnails = std::vector<std::vector<int>>;

/// Of a few evenly spaced images.
Thumbnails thumbnails_of(const Dataset& images);

/// Looks for the images behind some thumbnails.
class ThumbnailSearch {
 public:
  ThumbnailSearch(const Thumbnails& wanted, const std::string& normalize, torch::Device device);

  void look_at(const torch::Tensor& images);
  /// For each thumbnail, how many images were like it.
  const torch::Tensor& matches() const { return matches_; }
  /// One image may be like another by chance.
  bool found_most() const;

 private:
  torch::Tensor wanted_;
  torch::Tensor matches_;
  double tolerance_;
};

}  // namespace gputrain::app
