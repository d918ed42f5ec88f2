#include "apps/support/training/network.h"

#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "apps/support/report/output_file.h"

namespace fwdgrad::apps {

void save_state_dict(const Network& network, const std::filesystem::path& path) {
  const c10::Dict<std::string, at::Tensor> state;  // A handle, so it can still be filled.
  for (const auto& [name, tensor] : network.state) {
    state.insert(name, tensor.detach().cpu());
  }
  // This is torch::pickle_save, less the type tag on the dict, which Python's `weights_only`
  // refuses.
  std::string pickle;
  torch::jit::Pickler pickler([&](const char* bytes, size_t count) { pickle.append(bytes, count); },
                              nullptr, nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(state);
  pickler.stop();

  prepare_output_folder(path.parent_path(), {});
  replace_file(path, [&](const ByteSink& sink) {
    caffe2::serialize::PyTorchStreamWriter archive(sink);
    torch::jit::writeArchiveAndTensors("data", pickle.data(), pickle.size(), pickler.tensorData(),
                                       archive);
  });
}

}  // namespace fwdgrad::apps
