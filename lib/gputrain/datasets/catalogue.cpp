#include "gputrain/datasets/catalogue.h"

#include "gputrain/core/error.h"

namespace gputrain::datasets {

namespace {

std::string address_in(const Environment& environment, const std::string& name) {
  std::string address = environment.text(name);
  while (address.ends_with('/')) address.pop_back();
  return address;
}

}  // namespace

std::string hub_address(const Environment& environment) {
  const std::string endpoint = address_in(environment, "HF_ENDPOINT");
  return endpoint.empty() ? "https://huggingface.co" : endpoint;
}

// The MD5 sums are those that torchvision checks, and the SHA-256 sums those of the files on the hub.
// torchvision's weight files have the start of their SHA-256 sum in their names.
std::vector<CatalogueItem> catalogue(const Environment& environment) {
  using enum CatalogueItem::Kind;
  const std::string hub = hub_address(environment);
  const auto timm = [&](const std::string& model, const std::string& commit, const std::string& sha256) {
    return Download{hub + "/timm/" + model + "/resolve/" + commit + "/model.safetensors", "sha256", sha256};
  };
  const std::string toronto = "https://www.cs.toronto.edu/~kriz/";
  const std::string zalando = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/";
  std::vector<CatalogueItem> items = {
      {"cifar10",
       data,
       "CIFAR-10, 60000 colour images of 32x32",
       {{toronto + "cifar-10-python.tar.gz", "md5", "c58f30108f718f92721af3b95e74349a"}}},
      {"cifar100",
       data,
       "CIFAR-100, 60000 colour images of 32x32",
       {{toronto + "cifar-100-python.tar.gz", "md5", "eb9058c3a382ffc7106e4002c42a8d85"}}},
      {"fashion-mnist",
       data,
       "Fashion-MNIST, 70000 grey images of 28x28",
       {{zalando + "train-images-idx3-ubyte.gz", "md5", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"},
        {zalando + "train-labels-idx1-ubyte.gz", "md5", "25c81989df183df01b3e8a0aad5dffbe"},
        {zalando + "t10k-images-idx3-ubyte.gz", "md5", "bef4ecab320f06d8554ea6380940ec79"},
        {zalando + "t10k-labels-idx1-ubyte.gz", "md5", "bb300cfdad3c16e7a12a480ee83cd310"}},
       "/usr/share/datasets/fashion-mnist"},
      {"resnet18",
       weights,
       "ImageNet weights, timm/resnet18.a1_in1k",
       {timm("resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf",
             "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612")}},
      {"resnet34",
       weights,
       "ImageNet weights, torchvision's IMAGENET1K_V1",
       {{"https://download.pytorch.org/models/resnet34-b627a593.pth", "sha256", "b627a593"}}},
      {"resnet50",
       weights,
       "ImageNet weights, timm/resnet50.a1_in1k",
       {timm("resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef",
             "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb")}}};
  if (const std::string mirror = address_in(environment, "GPUTRAIN_MIRROR"); !mirror.empty()) {
    for (CatalogueItem& item : items) {
      for (Download& download : item.downloads) download.url = mirror + "/" + item.name + "/" + download.file();
    }
  }
  return items;
}

Path cache_folder(const Environment& environment) {
  return core::absolute_path(environment.text("GPUTRAIN_CACHE").empty()
                                 ? environment.user_folder("XDG_CACHE_HOME", ".cache") / "gputrain"
                                 : Path(environment.text("GPUTRAIN_CACHE")));
}

Path cached_path(const CatalogueItem& item, const Environment& environment) {
  const Path folder = cache_folder(environment) / item.name;
  return item.kind == CatalogueItem::Kind::data ? folder : folder / item.downloads.at(0).file();
}

Path resolve_name(const Path& path, CatalogueItem::Kind kind, const Environment& environment) {
  for (const CatalogueItem& item : catalogue(environment)) {
    if (item.kind != kind || item.name != path.string()) continue;
    for (const Path& copy : {path, cached_path(item, environment), item.installed}) {
      std::error_code absent;
      const auto status = std::filesystem::status(copy, absent);
      if (kind == CatalogueItem::Kind::data ? is_directory(status) : is_regular_file(status)) return copy;
    }
    throw InputError(item.name + " is not in " + cache_folder(environment).string(),
                     "run `gputrain fetch " + item.name +
                         "` on a machine that reaches the internet, or set GPUTRAIN_CACHE to a cache that has it");
  }
  return path;
}

}  // namespace gputrain::datasets
