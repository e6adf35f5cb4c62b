#include "gputrain/formats/torch_file.h"

#include <cstring>
#include <fmt/format.h>
#include <optional>

#include "gputrain/core/error.h"
#include "gputrain/core/mapped_file.h"
#include "gputrain/formats/archive_reader.h"
#include "gputrain/formats/pickle.h"

namespace gputrain::formats {

namespace {

using Entries = std::map<std::string_view, const Pickled*>;

constexpr std::string_view kZipMagic = "PK\3\4";
constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::size_t kMaxDimensions = 16;
constexpr std::size_t kMaxName = 1024;
constexpr std::size_t kMaxTensors = 100'000;
constexpr std::size_t kMaxEntries = 500'000;
constexpr int kMaxNesting = 4;  // more than any trainer's checkpoint has

std::string name_of(const Pickled& object) {
  if (object.as_text().size() > kMaxName) throw std::runtime_error("a name in it has more than 1024 bytes");
  return std::string(object.text);
}

std::size_t width_of(const std::string& type) {
  static const std::map<std::string, std::size_t> widths = {
      {"Double", 8},   {"Long", 8},  {"ComplexFloat", 8}, {"Float", 4}, {"Int", 4}, {"Half", 2},
      {"BFloat16", 2}, {"Short", 2}, {"Char", 1},         {"Byte", 1},  {"Bool", 1}};
  if (!widths.contains(type)) throw std::runtime_error("it has tensors of the unsupported type " + type);
  return widths.at(type);
}

/// A persistent id is ("storage", FloatStorage or the like, key, device, length).
std::string type_of(const Pickled& id) {
  const std::string_view name = id.item(1).text.substr(0, 40);
  return std::string(name.substr(0, name.rfind("Storage")));
}

bool is_dict(const Pickled& object) { return object.kind == Pickled::Kind::dict || object.calls("OrderedDict"); }

/// Empty unless `object` is a dict.
Entries entries_of(const Pickled& object) {
  Entries entries;
  if (!is_dict(object)) return entries;
  const auto add = [&](const Pickled& key, const Pickled& value) {
    if (key.kind == Pickled::Kind::text) entries[key.text.substr(0, kMaxName)] = &value;
  };
  // Python 2 passed the pairs to the constructor.
  if (object.kind == Pickled::Kind::call && !object.arguments->as_sequence().empty()) {
    for (const Pickled* pair : object.argument(0).as_sequence()) add(pair->item(0), pair->item(1));
  }
  for (std::size_t i = 1; i < object.items.size(); i += 2) add(*object.items[i - 1], *object.items[i]);
  return entries;
}

/// Empty unless `value` is a plain tensor or a parameter.
std::optional<TorchFile::Tensor> tensor_of(const Pickled& value) {
  const bool parameter = value.calls("_rebuild_parameter") || value.calls("_rebuild_parameter_with_state");
  const Pickled& call = parameter ? value.argument(0) : value;
  if ((!call.calls("_rebuild_tensor_v2") && !call.calls("_rebuild_tensor")) ||
      call.argument(0).kind != Pickled::Kind::persistent || call.argument(2).items.size() > kMaxDimensions ||
      call.argument(2).items.size() != call.argument(3).items.size()) {
    return std::nullopt;
  }
  const Pickled& id = *call.argument(0).arguments;
  if (id.items.size() > 5 && id.item(5).kind != Pickled::Kind::other)
    throw std::runtime_error("it has views of storages");
  return TorchFile::Tensor{type_of(id), name_of(id.item(2)), call.argument(1).as_integer(),
                           call.argument(2).as_integers(), call.argument(3).as_integers()};
}

/// Collects the tensors of a dict and of the dicts inside it. It names their storages, but leaves them empty.
class TensorSearch {
 public:
  TorchFile file;
  /// The class of an nn.Module that was met.
  std::string model;

  void visit(const Pickled& object, const std::string& prefix, int depth = 0) {
    if (object.state != nullptr && entries_in(*object.state).contains("_modules"))
      model = object.text.empty() ? "nn.Module" : object.text.substr(0, 80);  // the old format has the name elsewhere
    const std::size_t before = file.tensors.size();
    for (const auto& [key, value] : entries_in(object)) {
      const std::string name = prefix + std::string(key);
      if (name.size() > kMaxName) continue;
      if (const auto tensor = tensor_of(*value)) {
        file.storages.try_emplace(tensor->storage);
        file.tensors[name] = *tensor;
        continue;
      }
      file.others.insert(name);
      if (depth < kMaxNesting) visit(*value, name + ".", depth + 1);
    }
    if (file.tensors.size() > kMaxTensors) throw std::runtime_error("it holds more than 100000 tensors");
    if (!prefix.empty() && file.tensors.size() > before) file.wrappers.insert(prefix);
  }

 private:
  /// Dicts can share dicts, or hold themselves, so a small file could otherwise take for ever.
  Entries entries_in(const Pickled& object) {
    if (!is_dict(object)) return {};
    visited_ += object.items.size() / 2;
    if (object.arguments != nullptr && !object.arguments->items.empty()) visited_ += object.argument(0).items.size();
    if (visited_ > kMaxEntries) throw std::runtime_error("its dicts have more than 500000 entries");
    return entries_of(object);
  }

  std::size_t visited_ = 0;
};

TorchFile describe(const Pickled& root, const Path& path, bool whole) {
  if (root.module.starts_with("__torch__")) {
    throw InputError(path.string() + " is a TorchScript program, not a state dict",
                     "in Python, write `torch.save(torch.jit.load(FILE).state_dict(), NEW_FILE)`");
  }
  Entries entries = entries_of(root);
  for (const std::string key : {"state_dict", "model_state_dict", "model", "net"}) {
    if (whole || !entries.contains(key)) continue;
    TensorSearch inner;
    inner.visit(*entries[key], key + ".");
    if (!inner.file.tensors.empty()) return std::move(inner.file);
  }
  TensorSearch all;
  all.visit(root, "");
  if (!all.model.empty() && all.file.wrappers.empty()) {
    throw InputError(fmt::format("{} holds a pickled whole model of the class {}, which only its own Python code can "
                                 "rebuild",
                                 path.string(), all.model),
                     "load it in Python, and write its weights with `torch.save(model.state_dict(), FILE)`");
  }
  if (all.file.tensors.empty() && all.file.others.empty()) {
    throw InputError(path.string() + " was written by torch.save, but holds no dict of named tensors",
                     "write the weights with `torch.save(model.state_dict(), FILE)`");
  }
  return std::move(all.file);
}

TorchFile read_zip(const Path& path, std::size_t file_size, bool whole) {
  // torch.save does not compress, so this much is ample for a file that something else packed again.
  std::size_t allowed = 16 * file_size;
  const auto read_wanted = [&](std::map<std::string, std::string>& wanted, const std::string& folder) {
    ArchiveReader reader(path);
    while (const auto entry = reader.next()) {
      const std::string name = entry->name.substr(entry->name.find('/') + 1);
      const auto found = name.starts_with(folder) ? wanted.find(name.substr(folder.size())) : wanted.end();
      if (found == wanted.end()) continue;
      reader.read([&](std::string_view piece) {
        if (piece.size() > allowed) throw std::runtime_error("it unpacks to more than 16 times its size");
        allowed -= piece.size();
        found->second += piece;
      });
    }
  };
  std::map<std::string, std::string> records = {{"data.pkl", ""}, {"byteorder", ""}};
  read_wanted(records, "");
  if (records["byteorder"] == "big") throw std::runtime_error("it is big-endian");
  if (records["data.pkl"].empty()) {
    throw InputError(path.string() + " is a zip archive, but not one that torch.save wrote",
                     "unpack it if the weights are inside; convert those of NumPy or Keras to safetensors");
  }
  TorchFile file = describe(Pickle(records["data.pkl"]).root(), path, whole);
  read_wanted(file.storages, "data/");
  return file;
}

/// Three pickles about the writer, the object, its storages' keys, then each storage after its length.
TorchFile read_legacy(const Path& path, std::string_view bytes, bool whole) {
  for (int skipped = 0; skipped < 3; ++skipped) bytes = Pickle(bytes).rest();
  const Pickle content(bytes);
  TorchFile file = describe(content.root(), path, whole);
  std::map<std::string, std::size_t> widths;
  for (const Pickled& object : content.objects()) {
    if (object.kind != Pickled::Kind::persistent || object.arguments->item(0).text != "storage") continue;
    widths[name_of(object.arguments->item(2))] = width_of(type_of(*object.arguments));
  }
  const Pickle keys(content.rest());
  bytes = keys.rest();
  for (const Pickled* key : keys.root().as_sequence()) {
    const std::size_t width = widths[name_of(*key)];
    std::uint64_t length = 0;
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&length), sizeof length));
    if (width == 0 || length > bytes.size() / width) throw std::runtime_error("it is truncated");
    if (file.storages.contains(name_of(*key))) file.storages[name_of(*key)] = bytes.substr(0, length * width);
    bytes.remove_prefix(length * width);
  }
  return file;
}

bool lies_inside(const TorchFile::Tensor& tensor, const std::string& storage) {
  std::int64_t last = tensor.offset;
  std::int64_t count = 1;
  bool empty = false;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const std::int64_t length = std::max<std::int64_t>(tensor.shape[axis], 1);
    std::int64_t reach = 0;
    if (tensor.shape[axis] < 0 || tensor.strides[axis] < 0 || __builtin_mul_overflow(count, length, &count) ||
        __builtin_mul_overflow(length - 1, tensor.strides[axis], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
    empty |= tensor.shape[axis] == 0;
  }
  const auto stored = static_cast<std::int64_t>(storage.size() / width_of(tensor.type));
  return tensor.offset >= 0 && (empty ? tensor.offset <= stored : last < stored);
}

}  // namespace

bool is_torch_file(std::string_view bytes) {
  // From protocol 4 on, a frame's length comes before the number.
  return bytes.starts_with(kZipMagic) || bytes.substr(0, 24).find(kLegacyMagic) != std::string_view::npos;
}

TorchFile read_torch_file(const Path& path, bool whole) {
  const core::MappedFile mapped(path);
  const std::string_view bytes = mapped.bytes();
  try {
    TorchFile file =
        bytes.starts_with(kZipMagic) ? read_zip(path, bytes.size(), whole) : read_legacy(path, bytes, whole);
    for (const auto& [name, tensor] : file.tensors) {
      if (!lies_inside(tensor, file.storages.at(tensor.storage))) {
        throw std::runtime_error(fmt::format("the data of {:.80} is cut short", name));
      }
    }
    return file;
  } catch (const InputError&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("{} is not a whole state dict: {}", path.string(), error.what()),
                     "copy it again, or write it with `torch.save(model.state_dict(), FILE)`");
  }
}

}  // namespace gputrain::formats
