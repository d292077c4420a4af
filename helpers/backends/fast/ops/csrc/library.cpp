// Registers the ops. NAMESPACE names this very build, so that a package's copy can be loaded beside another.
#include <torch/library.h>

#include "embed.h"
#include "layers.h"

#define LIBRARY(name, m) TORCH_LIBRARY(name, m)  // Expands NAMESPACE, which TORCH_LIBRARY would take literally.

LIBRARY(NAMESPACE, m) {
  m.def("linear(Tensor x, Tensor?[] tensors, int[] sizes, int direct_rows) -> Tensor");
  m.def("rms_norm(Tensor x, Tensor norm_weight, float eps) -> Tensor");
  m.def("attention(Tensor qkv, Tensor(a!) pool, Tensor positions, Tensor slots, Tensor sequences, Tensor tables, "
        "int window, float scale) -> Tensor");
  m.def("embed(Tensor tokens, Tensor?[] tensors, int[] sizes, int dim) -> Tensor");
  m.def("layers(Tensor?[] tensors, int[] sizes, float eps, bool gelu, float scale, Tensor x, Tensor[] cos, "
        "Tensor[] sin, Tensor(a!)[] pools, Tensor positions, Tensor slots, Tensor sequences, Tensor tables, "
        "int direct_rows) -> Tensor");
  m.class_<Layers>("Layers")
      .def(torch::init<OptionalTensors, std::vector<int64_t>, double, bool, double>())
      .def("run", &Layers::run);
  m.impl("embed", c10::DispatchKey::CPU, TORCH_FN(embed));
  m.impl("linear", c10::DispatchKey::CPU, TORCH_FN(linear));
  m.impl("rms_norm", c10::DispatchKey::CPU, TORCH_FN(rms_norm));
  m.impl("attention", c10::DispatchKey::CPU, TORCH_FN(attention));
  m.impl("layers", c10::DispatchKey::CPU, TORCH_FN(layers));
}
