// Greedy decoding from a package of `export(folder, format="aoti")`, on libtorch alone. build.sh builds it.
//
//     ./generate FOLDER/model.pt2 NEW_TOKENS PROMPT_TOKEN...
#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <iterator>
#include <set>
#include <sstream>
#include <string>
#include <vector>

static void generate(const std::string& package, int64_t new_tokens, std::vector<int64_t> pending) {
  torch::inductor::AOTIModelPackageLoader step(package, "step");
  const auto facts = step.get_metadata();
  std::istringstream stop_list(facts.at("qcompile.stop_tokens"));
  const std::set<int64_t> stops(std::istream_iterator<int64_t>(stop_list), {});

  // A zeroed tensor is an empty KV cache, and each call appends to it.
  const int64_t page_tokens = std::stoll(facts.at("qcompile.page_tokens"));
  const int64_t state_pages = std::stoll(facts.at("qcompile.state_pages"));
  const int64_t pages = state_pages + (pending.size() + new_tokens + page_tokens - 1) / page_tokens;
  const at::Tensor cache = at::zeros({1, pages, std::stoll(facts.at("qcompile.page_bytes"))}, at::kByte);

  for (int64_t position = 0; new_tokens > 0; new_tokens--) {  // the whole prompt, then one token at a time
    const at::Tensor ids = at::tensor(pending).unsqueeze(0);
    const at::Tensor positions = at::arange(position, position + ids.size(1)).unsqueeze(0);
    const at::Tensor logits = step.run({ids, at::ones_like(ids), positions, cache})[0];
    position += ids.size(1);
    pending = {logits[0].argmax().item<int64_t>()};
    std::cout << pending[0] << ' ' << std::flush;
    if (stops.count(pending[0])) break;
  }
  std::cout << '\n';
}

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "usage: " << argv[0] << " FOLDER/model.pt2 NEW_TOKENS PROMPT_TOKEN...\n";
    return 2;
  }
  try {
    std::vector<int64_t> prompt;
    for (int index = 3; index < argc; index++) prompt.push_back(std::stoll(argv[index]));
    generate(argv[1], std::stoll(argv[2]), prompt);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
