#include <algorithm>

#include "gputrain/core/text.h"
#include "gputrain/datasets/image_list.h"

namespace gputrain::datasets {

namespace {

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view small) {
    return std::ranges::equal(word, small, {},
                              [](char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; });
  });
}

bool has_extension(std::string_view name, std::initializer_list<std::string_view> extensions) {
  const std::size_t dot = name.rfind('.');
  return dot != std::string_view::npos && is_one_of(name.substr(dot + 1), extensions);
}

bool is_junk_part(std::string_view part) {
  if (part.starts_with('.')) return part != ".";
  return is_one_of(part, {"__macosx",
                          "__pycache__",
                          "lost+found",
                          "@eadir",
                          "@recycle",
                          "@recently-snapshot",
                          "@__thumb",
                          "@tmp",
                          "#recycle",
                          "#snapshot",
                          "~snapshot",
                          "$recycle.bin",
                          "recycler",
                          "system volume information",
                          "network trash folder",
                          "temporary items",
                          "thumbs.db",
                          "ehthumbs.db",
                          "desktop.ini",
                          "icon\r"}) ||
         part.starts_with("~$") || part.ends_with("Zone.Identifier") ||
         (part.find('.') != std::string_view::npos &&
          (part.ends_with('~') || (part.starts_with('#') && part.ends_with('#'))));
}

}  // namespace

std::string_view split_named(std::string_view word) {
  if (is_one_of(word, {"train", "training"})) return "train";
  if (is_one_of(word, {"val", "valid", "validation"})) return "val";
  return is_one_of(word, {"test", "testing"}) ? "test" : "";
}

bool is_junk_file(std::string_view name) {
  if (has_extension(name, {"bak", "tmp", "swp", "orig", "part", "partial", "crdownload", "filepart"})) return true;
  for (std::size_t slash = 0; slash != std::string_view::npos; name.remove_prefix(slash + 1)) {
    slash = name.find('/');
    if (is_junk_part(name.substr(0, slash))) return true;
  }
  return false;
}

bool is_decodable_name(std::string_view name) {
  return has_extension(name, {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "ppm", "pgm", "tif", "tiff", "webp", "gif"});
}

bool is_image_name(std::string_view name) { return is_decodable_name(name) || has_extension(name, {"heic", "avif"}); }

bool is_table_name(std::string_view name) { return has_extension(name, {"csv", "tsv", "tab", "txt", "lst"}); }

bool may_be_image(std::string_view name) {
  // Cameras' raw files and thumbnails are TIFF or JPEG inside, but only repeat the image beside them.
  return !is_table_name(name) &&
         !has_extension(name, {"json", "xml", "md",  "cls", "npy", "npz", "mat", "dcm", "gz",  "zip",  "tar", "py",
                               "pdf",  "xmp", "thm", "dng", "nef", "cr2", "arw", "pef", "svs", "ndpi", "ovr"});
}

std::string_view image_format(std::string_view start) {
  using namespace std::string_view_literals;
  const auto has = [&](std::size_t at, std::string_view bytes) {
    return start.size() >= at && start.substr(at).starts_with(bytes);
  };
  if (has(0, "\xff\xd8")) return "JPEG";
  if (has(0, "\x89PNG")) return "PNG";
  if (has(0, "GIF87a") || has(0, "GIF89a")) return "GIF";
  if (has(0, "RIFF") && has(8, "WEBP")) return "WebP";
  if (has(0, "BM") && has(15, "\0\0\0"sv)) return "BMP";
  if (has(128, "DICM")) return "DICOM";
  if (has(0, "II*\0"sv) || has(0, "MM\0*"sv) || has(0, "II+\0"sv) || has(0, "MM\0+"sv)) return "TIFF";
  if ((has(0, "P2") || has(0, "P3") || has(0, "P5") || has(0, "P6")) && (has(2, "\n") || has(2, " ") || has(2, "\r")))
    return "PNM";
  if (has(4, "ftypavi")) return "AVIF";
  if (has(4, "ftyphei") || has(4, "ftypmif1")) return "HEIC";
  return has(4, "jP  ") ? "JPEG 2000" : "";
}

bool is_read_format(std::string_view format) {
  return is_one_of(format, {"jpeg", "png", "gif", "webp", "bmp", "tiff", "pnm"});
}

}  // namespace gputrain::datasets
