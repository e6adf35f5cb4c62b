#include "gputrain/datasets/hub_client.h"

#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "gputrain/core/text.h"
#include "gputrain/datasets/catalogue.h"
#include "gputrain/formats/json.h"

namespace gputrain::datasets {

namespace {

bool is_plain_in_url(unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; }

bool is_name_part(const std::string& part) {
  return !part.empty() && part.size() <= 96 && part[0] != '.' && std::ranges::all_of(part, is_plain_in_url);
}

std::string hub_token(const Environment& environment) {
  std::string token(core::trim(environment.text("HF_TOKEN")));
  if (token.empty()) {
    const Path file = environment.get("HF_TOKEN_PATH").value_or(hub_home(environment) / "token");
    token = core::trim(core::try_read_file(file).value_or(""));
  }
  if (token.size() > 4096 || !std::ranges::all_of(token, [](unsigned char c) { return std::isgraph(c) != 0; })) {
    throw InputError("your Hugging Face token has a space or another character that no token has",
                     "set HF_TOKEN again");
  }
  return token;
}

/// The address in the header `Link: <ADDRESS>; rel="next"`, or nothing.
std::string next_page(const std::string& headers) {
  for (const std::string& line : core::split(headers, '\n')) {
    const std::size_t end = line.find(">; rel=\"next\"");
    const std::size_t start = line.rfind('<', end);
    if (core::lower_case(line).starts_with("link:") && end != std::string::npos && start != std::string::npos) {
      return line.substr(start + 1, end - start - 1);
    }
  }
  return "";
}

HubFile hub_file_of(const Json& entry) {
  const bool is_large = entry.contains("lfs") && entry.at("lfs").is_object();
  HubFile file{entry.at("path"), entry.at("size"), is_large ? "sha256" : "git-sha1",
               (is_large ? entry.at("lfs") : entry).at("oid")};
  if (file.path.empty() || !core::stays_inside(file.path) || file.digest.size() != (is_large ? 64 : 40)) {
    throw std::runtime_error(fmt::format("the entry of '{:.80}' is not valid", file.path));
  }
  return file;
}

Error strange_answer(const std::exception& error) {
  return {fmt::format("the Hugging Face Hub gave an answer that cannot be read: {:.200}", error.what()),
          "check HF_ENDPOINT, and whether a proxy wants you to sign in"};
}

}  // namespace

std::string HubName::folder() const { return kind + "--" + core::replace_all(repository, "/", "--"); }

HubName parse_hub_name(const std::string& name) {
  const std::size_t at = name.find('@');
  std::vector<std::string> parts = core::split(name.substr(0, at).substr(std::string_view("hf:").size()), '/');
  HubName parsed{"models", "", at == std::string::npos ? "" : name.substr(at + 1)};
  if (parts.size() == 3 && parts[0] == "datasets") {
    parsed.kind = parts[0];
    parts.erase(parts.begin());
  }
  const bool has_bad_revision =
      at != std::string::npos && !std::ranges::all_of(core::split(parsed.revision + "/x", '/'), is_name_part);
  if (parts.size() != 2 || !std::ranges::all_of(parts, is_name_part) || has_bad_revision) {
    throw InputError(fmt::format("'{:.120}' is not a name on the Hugging Face Hub", name),
                     "write hf:ORG/NAME or hf:ORG/NAME@REVISION, as in hf:HuggingFaceTB/SmolLM2-135M-Instruct");
  }
  parsed.repository = core::join(parts, "/");
  return parsed;
}

bool is_commit(const std::string& revision) {
  return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::string percent_encoded(const std::string& text) {
  std::string encoded;
  for (const unsigned char c : text) {
    encoded += is_plain_in_url(c) ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return encoded;
}

Path hub_home(const Environment& environment) {
  return environment.text("HF_HOME").empty() ? environment.user_folder("XDG_CACHE_HOME", ".cache") / "huggingface"
                                             : Path(environment.text("HF_HOME"));
}

std::vector<HubFile> without_duplicates(const std::vector<HubFile>& files) {
  static const std::set<Path> other_formats = {".bin", ".pt",   ".pth",       ".ckpt", ".h5",     ".msgpack",
                                               ".ot",  ".onnx", ".onnx_data", ".gguf", ".tflite", ".nemo"};
  static const std::set<Path> export_folders = {"onnx", "openvino", "coreml", "original", "metal", "runs"};
  std::set<Path> with_safetensors;
  bool has_model = false;
  for (const HubFile& file : files) {
    if (!file.path.ends_with(".safetensors")) continue;
    with_safetensors.insert(Path(file.path).parent_path());
    has_model |= file.path.starts_with("model");
  }
  std::vector<HubFile> wanted;
  std::ranges::copy_if(files, std::back_inserter(wanted), [&](const HubFile& file) {
    const Path path = file.path;
    // Mistral publishes its weights a second time, under that name.
    if (has_model && (export_folders.contains(*path.begin()) || file.path.starts_with("consolidated"))) return false;
    const bool is_other_format = other_formats.contains(path.extension()) || file.path.ends_with(".bin.index.json");
    return !is_other_format || !with_safetensors.contains(path.parent_path());
  });
  return wanted;
}

HubClient::HubClient(HubName name, Path scratch, Environment environment)
    : name_(std::move(name)),
      scratch_(std::move(scratch)),
      environment_(std::move(environment)),
      token_(hub_token(environment_)),
      api_(fmt::format("{}/api/{}/{}", hub_address(environment_), name_.kind, name_.repository)) {}

Download HubClient::request(const std::string& url) const {
  return {.url = url, .token = token_, .mirror_variable = "HF_ENDPOINT"};
}

std::string HubClient::token_advice() const {
  return token_.empty() ? "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"
                        : "check that your token is valid, belongs to that account, and may read this repository";
}

Page HubClient::ask(const std::string& url) const {
  try {
    return read_page(request(url), scratch_, environment_);
  } catch (const Refusal& refusal) {
    // The Hub does not tell a stranger whether a private repository exists.
    throw InputError(
        fmt::format("the Hugging Face Hub has no {}{} that you may read (status {})", name_.repository,
                    name_.revision.empty() ? "" : " with the revision " + name_.revision, refusal.status()),
        "check the spelling; if it is private or gated, get access for your account, and " + token_advice());
  }
}

std::string HubClient::commit_of(const std::string& revision) const {
  const Page page = ask(api_ + "/revision/" + percent_encoded(revision));
  try {
    std::string commit = Json::parse(page.body).at("sha");
    if (!is_commit(commit)) throw std::runtime_error("it names no commit");
    return commit;
  } catch (const std::exception& error) {
    throw strange_answer(error);
  }
}

std::vector<HubFile> HubClient::files_of(const std::string& commit) const {
  std::vector<HubFile> files;
  std::set<std::string> asked;
  const std::string tree = api_ + "/tree/" + commit;
  for (std::string query = "?recursive=true"; asked.insert(query).second;) {
    const Page page = ask(tree + query);
    try {
      const Json entries = Json::parse(page.body);
      for (const Json& entry : entries.get_ref<const Json::array_t&>()) {
        if (entry.at("type") == "file") files.push_back(hub_file_of(entry));
      }
    } catch (const std::exception& error) {
      throw strange_answer(error);
    }
    // Only the query is taken, so that the token goes to no other host.
    const std::string next = next_page(page.headers);
    if (next.find('?') != std::string::npos) query = next.substr(next.find('?'));
  }
  return files;
}

Download HubClient::source_of(const std::string& commit, const HubFile& file) const {
  Download source = request(fmt::format("{}/{}{}/resolve/{}/{}", hub_address(environment_),
                                        name_.kind == "models" ? "" : name_.kind + "/", name_.repository, commit,
                                        core::replace_all(percent_encoded(file.path), "%2F", "/")));
  source.algorithm = file.algorithm;
  source.digest = file.digest;
  source.size = file.size;
  return source;
}

void HubClient::download(const std::string& commit, const HubFile& file, const Path& to) const {
  try {
    obtain(source_of(commit, file), to, environment_);
  } catch (const Refusal& refusal) {
    if (refusal.status() == 404) throw;
    // Anyone may list a gated repository.
    throw InputError(
        fmt::format("{} is gated: the Hub lists {}, but refuses to send it (status {})", name_.repository, file.path,
                    refusal.status()),
        fmt::format("sign in at https://huggingface.co/{}{}, accept its terms and wait for access; then {}",
                    name_.kind == "models" ? "" : name_.kind + "/", name_.repository, token_advice()));
  }
}

}  // namespace gputrain::datasets
