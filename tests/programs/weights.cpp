// Loads weights into a model with the names and shapes of a safetensors file, and saves that model:
//   test-weights MODEL.safetensors WEIGHTS RESULT.safetensors
// Without arguments, it does so for each line of JSON on its input, and answers with a line. The result is written even
// if the weights are refused, to show that the model is as it was.

#include "gputrain/models/weights.h"

#include <iostream>

#include "gputrain/core/error.h"
#include "gputrain/formats/json.h"
#include "gputrain/models/tensor_file.h"

namespace {

void add(torch::nn::Module& root, const std::string& name, const torch::Tensor& tensor) {
  const std::size_t dot = name.find('.');
  if (dot == std::string::npos) {
    root.register_parameter(name, tensor, tensor.is_floating_point());
    return;
  }
  const std::string child = name.substr(0, dot);
  if (!root.named_children().contains(child)) root.register_module(child, std::make_shared<torch::nn::Module>());
  add(*root.named_children()[child], name.substr(dot + 1), tensor);
}

gputrain::Json serve(const gputrain::Json& request) {
  std::filesystem::current_path(request.at("folder").get<std::string>());
  gputrain::models::Tensors tensors =
      gputrain::models::read_tensors(request.value("model", "model.safetensors")).tensors;
  for (auto& entry : tensors) entry.second = entry.second.clone();
  if (request.contains("tie")) tensors.at(request["tie"][1]) = tensors.at(request["tie"][0]);
  torch::nn::Module model;
  for (const auto& [name, tensor] : tensors) add(model, name, tensor);
  if (request.contains("frozen")) tensors.at(request["frozen"]).set_requires_grad(false);
  gputrain::Json answer = {{"code", 0}};
  try {
    answer["text"] = gputrain::load_weights(model, request.at("weights").get<std::string>(), request.at("head"));
  } catch (const gputrain::Error& error) {
    answer = {{"code", error.exit_code()}, {"text", error.what() + ("\n" + error.remedy())}};
  }
  gputrain::save_weights(model, request.value("result", "result.safetensors"));
  return answer;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 4) {
    const auto answer =
        serve({{"folder", "."}, {"model", argv[1]}, {"weights", argv[2]}, {"result", argv[3]}, {"head", ""}});
    std::cout << answer["text"] << '\n';
    return answer["code"];
  }
  for (std::string line; std::getline(std::cin, line);)
    std::cout << gputrain::formats::to_text(serve(gputrain::Json::parse(line))) << '\n' << std::flush;
}
