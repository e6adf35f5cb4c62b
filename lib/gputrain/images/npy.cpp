#include "gputrain/images/npy.h"

#include <cstring>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"

namespace gputrain::images {

namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

struct Npy {
  std::string name;
  std::shared_ptr<const core::MappedFile> file;
  NumberType type;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  const char* values = nullptr;

  [[noreturn]] void refuse(std::string_view fault, const std::string& remedy = "copy or save it again") const {
    throw InputError(fmt::format("{} {}", name, fault), remedy);
  }
};

/// The header is a Python dict of three known keys, so it is enough to look between two marks after each.
std::string_view value_of(std::string_view header, std::string_view key, char opening, char closing) {
  const std::size_t found = header.find(key);
  const std::size_t begin = found == std::string_view::npos ? found : header.find(opening, found + key.size());
  if (begin == std::string_view::npos) return {};
  header.remove_prefix(begin + 1);
  return core::trim(header.substr(0, header.find(closing)));
}

Npy open_npy(const NpyBytes& stored) {
  Npy npy{stored.name, stored.file};
  const std::string_view bytes = stored.bytes;
  if (bytes.size() < 12 || !bytes.starts_with(kMagic)) npy.refuse("is not a .npy file");
  const std::size_t start = bytes[kMagic.size()] == 1 ? 10 : 12;
  std::size_t length = 0;
  std::memcpy(&length, &bytes[8], start - 8);
  if (length > bytes.size() - start || length > 1 << 16) npy.refuse("has no whole header");
  const std::string_view header = bytes.substr(start, length);

  const std::string_view type = value_of(header, "'descr'", '\'', '\'');
  const auto among = [&](std::size_t at, std::string_view letters) { return letters.find(type[at]) < letters.size(); };
  if (type.size() != 3 || !among(0, "<|>") || !among(1, "buif") || !among(2, "1248") || type.ends_with("f1")) {
    npy.refuse(fmt::format("holds values of the type '{:.20}'", type), "save images as uint8, and labels as numbers");
  }
  npy.type = {type[1], type[2] - '0', type[0] == '>'};
  for (const std::string& word : core::split(value_of(header, "'shape'", '(', ')'), ',')) {
    if (!core::trim(word).empty()) npy.shape.push_back(core::parse_integer(core::trim(word)).value_or(-1));
  }
  const bool column_major = value_of(header, "'fortran_order'", ':', ',') == "True";
  npy.strides.resize(npy.shape.size());
  std::int64_t size = npy.type.width;
  for (std::size_t i = 0; i < npy.shape.size(); ++i) {
    const std::size_t axis = column_major ? i : npy.shape.size() - 1 - i;
    npy.strides[axis] = size;
    if (npy.shape[axis] < 0 || __builtin_mul_overflow(size, npy.shape[axis], &size)) npy.refuse("has an absurd shape");
  }
  if (size > std::ssize(bytes.substr(start + length))) npy.refuse("is truncated");
  npy.values = bytes.data() + start + length;
  return npy;
}

/// A number for each image, or a one-hot row.
std::vector<std::int64_t> labels_of(const Npy& npy, std::int64_t images) {
  const bool is_one_row = npy.shape.size() == 2 && npy.shape[0] == 1 && images > 1;
  const std::int64_t columns = npy.shape.size() == 2 && !is_one_row ? npy.shape[1] : 1;
  if (npy.shape.empty() || npy.shape.size() > 2 || columns == 0) {
    npy.refuse("does not hold one whole number an image", "save the labels in the shape (N,)");
  }
  std::vector<std::int64_t> labels(npy.shape[is_one_row ? 1 : 0]);
  for (std::int64_t i = 0; i < std::ssize(labels); ++i) {
    const char* row = npy.values + i * npy.strides[is_one_row ? 1 : 0];
    if (columns == 1) {
      labels[i] = whole_label(read_number(row, npy.type), npy.name);
      continue;
    }
    std::int64_t marks = 0;
    for (std::int64_t column = 0; column < columns; ++column) {
      const double value = read_number(row + column * npy.strides[1], npy.type);
      if (value != 0) marks += value == 1 ? 1 : 2, labels[i] = column;
    }
    if (marks != 1) {
      npy.refuse(fmt::format("has {} numbers an image, and row {} is not one 1 among zeros", columns, i),
                 "give each image exactly one class; gputrain-train does not learn several labels an image");
    }
  }
  return labels;
}

ImageArray images_of(const Npy& npy) {
  const auto& shape = npy.shape;
  const auto is_channels = [&](std::size_t axis) {
    return shape.size() == 4 && (shape[axis] == 1 || shape[axis] == 3);
  };
  if (shape.size() != 3 && !is_channels(3) && !is_channels(1)) {
    npy.refuse(fmt::format("has the shape {:.80}", fmt::format("{}", shape)),
               "save images as (N, H, W), (N, H, W, C) or (N, C, H, W), with 1 or 3 channels");
  }
  if (!(npy.type.kind == 'u' && npy.type.width == 1) &&
      !(npy.type.kind == 'f' && npy.type.width >= 4 && !npy.type.is_big_endian)) {
    npy.refuse("holds neither uint8, float32 nor float64", "save images as uint8");
  }
  const std::size_t rows = is_channels(1) && !is_channels(3) ? 2 : 1;
  ImageArray array{.name = npy.name,
                   .height = shape[rows],
                   .width = shape[rows + 1],
                   .stride = {npy.strides[0], npy.strides[rows], npy.strides[rows + 1]},
                   .blocks = {{npy.file, npy.values, shape[0]}}};
  if (npy.type.kind == 'f')
    array.element = npy.type.width == 4 ? ImageArray::Element::float32 : ImageArray::Element::float64;
  if (shape.size() == 4) {
    array.channels = shape[rows == 2 ? 1 : 3];
    array.stride.channel = npy.strides[rows == 2 ? 1 : 3];
  }
  return array;
}

}  // namespace

ImageArray read_npy_images(const NpyBytes& images, const NpyBytes& labels) {
  ImageArray array = images_of(open_npy(images));
  array.labels = labels_of(open_npy(labels), array.blocks[0].count);
  return array;
}

}  // namespace gputrain::images
