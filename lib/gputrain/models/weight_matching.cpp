#include "gputrain/models/weight_matching.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <regex>
#include <torch/utils.h>

#include "gputrain/core/error.h"
#include "gputrain/core/text.h"
#include "gputrain/models/parameter_shard.h"

namespace gputrain::models {

namespace {

using Names = std::vector<std::string>;

constexpr std::size_t kListedNames = 5;
/// Far more than wrappers nest, and than a checkpoint has copies of its model. They bound the work for any file.
constexpr int kMaxPrefixParts = 12;
constexpr std::size_t kMaxPrefixes = 32;

std::string layer_of(const std::string& name) { return name.substr(0, name.find('.')); }
bool lies_in(const std::string& name, const std::string& layer) {
  return !layer.empty() && name.starts_with(layer + ".");
}

/// Without what torch.compile and activation checkpointing put into the names of the layers that they wrap.
std::string unwrapped(std::string name) {
  for (const char* part : {"._orig_mod.", "._checkpoint_wrapped_module."}) name = core::replace_all(name, part, ".");
  return name;
}

Names first_few(Names names, const char* rest = "and {} more") {
  if (const std::size_t count = names.size(); count > kListedNames + 1) {
    names.resize(kListedNames);
    names.push_back(fmt::format(fmt::runtime(rest), count - kListedNames));
  }
  return names;
}

/// The prefixes under which the file has names of the model, those with the most first.
Names prefixes_of(const Tensors& stored, const Tensors& wanted, const std::string& key) {
  std::map<std::string, int> counts;
  for (const auto& entry : stored) {
    const std::string& name = entry.first;
    std::size_t start = 0;
    for (int part = 0; part <= kMaxPrefixParts; ++part) {
      const std::string rest = name.substr(start);
      if (wanted.contains(rest) || wanted.contains(unwrapped(rest))) ++counts[name.substr(0, start)];
      start = name.find('.', start) + 1;
      if (start == 0) break;
    }
  }
  const std::string part = "." + key + (key.ends_with('.') ? "" : ".");
  Names prefixes;
  for (const auto& entry : counts) {
    if (key.empty() || ("." + entry.first).find(part) != std::string::npos) prefixes.push_back(entry.first);
  }
  std::ranges::stable_sort(prefixes, std::greater(), [&](const std::string& prefix) { return counts[prefix]; });
  prefixes.resize(std::min(prefixes.size(), kMaxPrefixes));
  return prefixes;
}

/// The model's tensors that the file need not have.
std::set<std::string> optional_names(const TensorFile& stored, const torch::nn::Module& model) {
  std::set<std::string> names;
  // Files from before PyTorch 0.4.1, torchvision's ResNets among them, have no such counters.
  for (const auto& entry : state_of(model)) {
    if (entry.first.ends_with("num_batches_tracked")) names.insert(entry.first);
  }
  const auto frozen = stored.metadata.find("frozen");
  if (frozen == stored.metadata.end() || frozen->second != "left out") return names;
  for (const auto& item : model.named_parameters()) {
    if (item.value().defined() && !item.value().requires_grad()) names.insert(item.key());
  }
  return names;
}

bool same_values(const torch::Tensor& a, const torch::Tensor& b) { return a.dtype() == b.dtype() && a.equal(b); }

/// One reading of the file: the model is what stands under `prefix`.
class Reading {
 public:
  Reading(const TensorFile& stored, Tensors wanted, const std::set<std::string>& optional, std::string prefix,
          const std::string& head)
      : prefix_(std::move(prefix)) {
    for (const std::string& wrapper : stored.wrappers) {
      if (prefix_.starts_with(wrapper)) wrapper_ = wrapper;  // in sorted order, so the longest comes last
    }
    for (const auto& [name, tensor] : stored.tensors) {
      if (name.starts_with(prefix_)) {
        const std::string rest = name.substr(prefix_.size());
        match_.tensors[wanted.contains(rest) ? rest : unwrapped(rest)] = tensor;
      } else if (name.starts_with(wrapper_)) {
        left_out_.push_back(name.substr(wrapper_.size()));
      }
    }
    if (!wrapper_.empty())
      match_.notices.push_back(fmt::format("took the weights under '{}'", wrapper_.substr(0, wrapper_.size() - 1)));
    if (prefix_ != wrapper_)
      match_.notices.push_back(fmt::format("dropped the prefix '{}' from its names", prefix_.substr(wrapper_.size())));
    match_.head_is_new = keep_own_head(wanted, head);
    leave_out_extras(wanted);
    share_tied(wanted);
    std::erase_if(wanted, [&](const auto& entry) {
      return optional.contains(entry.first) && !match_.tensors.contains(entry.first);
    });
    compare(stored, wanted);
  }

  bool fits() const { return missing_.empty() && conflicts_.empty() && unknown_.empty(); }
  const std::string& prefix() const { return prefix_; }

  bool same_as(const Reading& other) const {
    return std::ranges::equal(match_.tensors, other.match_.tensors, [](const auto& a, const auto& b) {
      return a.first == b.first && same_values(a.second, b.second);
    });
  }

  Match match() const {
    Match result = match_;
    if (!left_out_.empty())
      result.notices.push_back(
          fmt::format("left out what the model has no place for: {:.600}", core::join(first_few(left_out_), ", ")));
    return result;
  }

  /// Some of each kind, so that the names of both sides show.
  std::string mismatches() const {
    Names lines = match_.notices;
    lines = core::concatenated(lines, first_few(conflicts_, "and {} more differ"));
    lines = core::concatenated(lines, first_few(missing_, "and {} more are not in the file"));
    Names unknown = unknown_;
    for (const std::string& name : left_out_) unknown.push_back(fmt::format("{:.200} is not in the model", name));
    return core::join(core::concatenated(lines, first_few(unknown, "and {} more are not in the model")), "\n    ");
  }

 private:
  /// Takes the head out of both sides if the file has none, or one for other classes. Returns whether it did.
  bool keep_own_head(Tensors& wanted, const std::string& head) {
    Tensors& stored = match_.tensors;
    const auto in_head = [&](const auto& entry) { return lies_in(entry.first, head); };
    const auto is_stored = [&](const auto& entry) { return stored.contains(entry.first); };
    // Another number of inputs means another network, not other classes.
    const auto resized = std::ranges::find_if(wanted, [&](const auto& entry) {
      if (!in_head(entry) || !is_stored(entry)) return false;
      const torch::Tensor &own = entry.second, &other = stored.at(entry.first);
      return own.dim() > 1 && other.dim() > 1 && own.size(0) != other.size(0) &&
             own.sizes().slice(1) == other.sizes().slice(1);
    });
    if (resized != wanted.end()) {
      match_.notices.push_back(
          fmt::format("replaced the head '{}', which has {} outputs in the file and {} in the model", head,
                      stored.at(resized->first).size(0), resized->second.size(0)));
    } else if (std::ranges::any_of(wanted, in_head) && std::ranges::any_of(wanted, is_stored) &&
               std::ranges::none_of(wanted, [&](const auto& entry) { return in_head(entry) && is_stored(entry); })) {
      match_.notices.push_back(fmt::format("the file has no head '{}' like the model's, so a fresh one is used", head));
      for (const auto& entry : stored) {
        if (in_head(entry)) left_out_.push_back(entry.first);
      }
    } else {
      return false;
    }
    std::erase_if(stored, in_head);
    std::erase_if(wanted, in_head);
    return true;
  }

  /// Beside the model's layers, only what is known to be no part of a network may be left out. Any other extra layer
  /// means another network: a ResNet-34 has every tensor of a ResNet-18.
  void leave_out_extras(const Tensors& wanted) {
    static const std::regex training_only(
        "loss|criteri|metric|accuracy|(^|_)acc($|_)|class_weight|pos_weight|n_averaged", std::regex::icase);
    static const std::regex other_head("head|classif|project|predict|prototypes|^(fc|linear|last_linear)$",
                                       std::regex::icase);
    std::set<std::string> layers;
    for (const auto& entry : wanted) layers.insert(layer_of(entry.first));
    std::erase_if(match_.tensors, [&](const auto& entry) {
      const std::string& name = entry.first;
      if (wanted.contains(name)) return false;
      const std::string layer = layer_of(name).substr(0, 100);
      const bool is_counter = name.ends_with("total_ops") || name.ends_with("total_params");  // from the profiler thop
      const bool is_extra = !layers.contains(layer) && (std::regex_search(layer, training_only) ||
                                                        (match_.head_is_new && std::regex_search(layer, other_head)));
      if (is_counter || is_extra) left_out_.push_back(name);
      return is_counter || is_extra;
    });
  }

  /// A tensor that the model has under several names may be in the file under any of them.
  void share_tied(Tensors& wanted) {
    std::map<const c10::TensorImpl*, std::string> stored_as;
    for (const auto& [name, tensor] : wanted) {
      if (!match_.tensors.contains(name)) continue;
      const std::string& first = stored_as.try_emplace(tensor.unsafeGetTensorImpl(), name).first->second;
      if (first != name && !same_values(match_.tensors[first], match_.tensors[name]))
        conflicts_.push_back(fmt::format("{} and {} are tied in the model but differ in the file", first, name));
    }
    std::erase_if(wanted, [&](const auto& entry) {
      return !match_.tensors.contains(entry.first) && stored_as.contains(entry.second.unsafeGetTensorImpl());
    });
  }

  void compare(const TensorFile& stored, const Tensors& wanted) {
    for (const auto& [name, tensor] : wanted) {
      const auto other = match_.tensors.find(name);
      if (other != match_.tensors.end()) {
        if (other->second.sizes() == tensor.sizes()) continue;
        conflicts_.push_back(fmt::format("{} is {:.200} in the file and {} in the model", name,
                                         fmt::to_string(other->second.sizes().vec()), tensor.sizes().vec()));
      } else if (stored.others.contains(prefix_ + name)) {
        missing_.insert(missing_.begin(), fmt::format("the file's entry '{}' is not a plain tensor", name));
      } else {
        missing_.push_back(name + " is not in the file");
      }
    }
    for (const auto& entry : match_.tensors) {
      if (!wanted.contains(entry.first)) unknown_.push_back(fmt::format("{:.200} is not in the model", entry.first));
    }
  }

  std::string prefix_;
  std::string wrapper_;
  Match match_;
  Names left_out_;
  Names missing_, conflicts_, unknown_;
};

}  // namespace

Match match_weights(const TensorFile& stored, const torch::nn::Module& model, const std::string& file,
                    const MatchOptions& options) {
  const Tensors wanted = state_of(model);
  const std::set<std::string> optional = optional_names(stored, model);
  Names prefixes = prefixes_of(stored.tensors, wanted, options.key);
  if (prefixes.empty() && !options.key.empty()) {
    const Names all = prefixes_of(stored.tensors, wanted, "");
    if (!all.empty()) {
      throw InputError(fmt::format("{} has no weights of the model under '{}'", file, options.key),
                       all[0].empty() ? "leave out --weights-key" : fmt::format("most are under '{:.200}'", all[0]));
    }
  }
  if (prefixes.empty()) prefixes.emplace_back();
  std::vector<Reading> fitting;
  for (const std::string& prefix : prefixes) {
    Reading reading(stored, wanted, optional, prefix, options.head);
    // A module that is registered under two names is in the file twice.
    if (reading.fits() && std::ranges::none_of(fitting, [&](const Reading& other) { return reading.same_as(other); }))
      fitting.push_back(std::move(reading));
  }
  if (fitting.size() == 1) return fitting[0].match();
  if (fitting.empty()) {
    throw InputError(fmt::format("{} does not fit the model:\n    {}", file,
                                 Reading(stored, wanted, optional, prefixes[0], options.head).mismatches()),
                     "choose the model that these weights were saved from");
  }
  Names choices;
  for (const Reading& reading : fitting)
    choices.push_back(fmt::format("'{:.200}'", reading.prefix().substr(0, reading.prefix().size() - 1)));
  throw InputError(fmt::format("{} holds several sets of weights that fit the model, under {}", file,
                               core::join(first_few(choices), ", ")),
                   "choose one with gputrain-train's --weights-key, or save it in a file of its own");
}

std::string apply_match(torch::nn::Module& model, const Match& match, const std::string& file) {
  const Tensors state = state_of(model);
  for (const auto& [name, tensor] : match.tensors) assign(state.at(name), tensor);
  return match.notices.empty() ? "" : fmt::format("{}: {}", file, core::join(match.notices, "; "));
}

}  // namespace gputrain::models
