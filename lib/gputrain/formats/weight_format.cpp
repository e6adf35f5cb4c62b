#include "gputrain/formats/weight_format.h"

#include <fmt/format.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/formats/torch_file.h"

namespace gputrain::formats {

namespace {

struct OtherFormat {
  std::string_view start;
  const char* what;
  const char* remedy;
};

constexpr const char* kConvert = "use the model's PyTorch weights, as safetensors or from torch.save";
constexpr const char* kUnpack = "unpack it, and name the file of weights";
constexpr const char* kDownload = "download it again from the address of the file itself, and not of its page";

constexpr OtherFormat kOtherFormats[] = {
    {"version https://git-lfs", "a Git LFS pointer, a short text that stands in for the weights",
     "install Git LFS, and run `git lfs pull` in the repository"},
    {"<!doctype", "a web page", kDownload},
    {"<html", "a web page", kDownload},
    {"<?xml", "an XML text, such as a server's error message", kDownload},
    {"gguf", "a GGUF file for llama.cpp", kConvert},
    {"\x89hdf", "an HDF5 file, as Keras writes them", kConvert},
    {"\x93numpy", "a NumPy array", kConvert},
    {"\x1f\x8b\x08", "compressed with gzip", kUnpack},
    {"\xfd\x37zxz", "compressed with xz", kUnpack},
};

/// Eight bytes of length, of which the format's limit leaves the last four empty, and then JSON.
bool starts_as_safetensors(std::string_view bytes) {
  return bytes.size() > 8 && bytes.substr(4, 5) == std::string_view("\0\0\0\0{", 5);
}

}  // namespace

WeightFormat weight_format(std::string_view bytes, const std::string& name) {
  const auto refusal = [&](const char* what, const char* remedy) {
    return InputError(fmt::format("{} is {}", name, what), remedy);
  };
  if (bytes.empty()) throw refusal("empty", "copy or download it again, and check that the disk is not full");
  if (starts_as_safetensors(bytes)) return WeightFormat::safetensors;
  if (is_torch_file(bytes)) return WeightFormat::torch;
  std::string_view text = bytes.substr(0, 256);
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  const std::string start = core::lower_case(core::trim(text));
  if (start.starts_with('{')) return WeightFormat::shard_index;
  for (const OtherFormat& other : kOtherFormats) {
    if (start.starts_with(other.start)) throw refusal(other.what, other.remedy);
  }
  if (bytes.size() > 257 && bytes.substr(257).starts_with("ustar")) throw refusal("a tar archive", kUnpack);
  if (bytes.starts_with('\x08') && name.ends_with(".onnx")) throw refusal("an ONNX model", kConvert);
  if (bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5)
    throw refusal("a pickle that torch.save did not write", "load it in Python, and write it with torch.save");
  return WeightFormat::safetensors;
}

}  // namespace gputrain::formats
