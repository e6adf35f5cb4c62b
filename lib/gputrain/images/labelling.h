#pragma once

#include "gputrain/core/error.h"
#include "gputrain/datasets/image_list.h"
#include "gputrain/images/reading.h"

namespace gputrain::images {

struct LabelledImage {
  /// In the list's images.
  std::int64_t index = 0;
  std::int64_t label = 0;
};

struct Labelling {
  std::vector<std::string> classes;
  std::vector<LabelledImage> train;
  std::vector<LabelledImage> validation;
  /// The tables that gave labels, by their names in the list.
  std::vector<std::string> tables;
  Notes notes;
};

/// Nothing says which class an image has.
class NoLabels : public InputError {
 public:
  using InputError::InputError;
};

/// Finds the splits and classes from the folders and tables, or refuses where they can be read in two ways. Class
/// folders are numbered as torchvision's ImageFolder does.
Labelling label_images(const datasets::ImageList& list, const Reading& reading);

/// For `kFirstReleaseLayout`.
Labelling label_as_first_release(const datasets::ImageList& list);

/// The refusal for validation images of a class that the training images lack.
InputError unknown_class(const std::string& name, const Path& place, const std::vector<std::string>& classes);

/// Notes the files that are not used, and warns of those that may be a class or its labels.
void note_passed_over(const datasets::ImageList& list, const std::string& class_parent, Labelling& labelling);

/// Says where the labels of `list` seem to be, in a form that is not read.
NoLabels missing_labels(const datasets::ImageList& list, const Reading& reading);

}  // namespace gputrain::images
