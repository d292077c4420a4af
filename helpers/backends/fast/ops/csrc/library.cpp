// Registers the ops. NAMESPACE names this very build, so that a package's copy can be loaded beside another.
#include <torch/library.h>

#include "attention.h"
#include "layer.h"
#include "linear.h"

#define LIBRARY(name, m) TORCH_LIBRARY(name, m)  // Expands NAMESPACE, which TORCH_LIBRARY would take literally.

LIBRARY(NAMESPACE, m) {
  m.def("linear(Tensor x, Tensor weight, Tensor? scales, Tensor? bias, int outputs, int direct_rows) -> Tensor");
  m.def("attention(Tensor qkv, Tensor(a!) pool, Tensor positions, Tensor slots, Tensor sequences, Tensor tables, "
        "int window, float scale) -> Tensor");
  m.def("layer(Tensor x, Tensor?[] linears, int[] outputs, Tensor?[] norms, float eps, bool gelu, Tensor? cos, "
        "Tensor? sin, Tensor(a!) pool, Tensor positions, Tensor slots, Tensor sequences, Tensor tables, int window, "
        "float scale, int direct_rows) -> Tensor");
  m.impl("layer", c10::DispatchKey::CPU, TORCH_FN(layer));
  m.impl("linear", c10::DispatchKey::CPU, TORCH_FN(linear));
  m.impl("attention", c10::DispatchKey::CPU, TORCH_FN(attention));
}
