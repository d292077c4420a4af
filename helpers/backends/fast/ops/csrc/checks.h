// The kernels read raw memory, so each op first checks the shape, dtype and layout of its tensors.
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <algorithm>

using OptionalTensor = std::optional<at::Tensor>;
using OptionalTensors = c10::List<OptionalTensor>;

inline void check_tensor(const at::Tensor& tensor, at::IntArrayRef sizes, at::ScalarType dtype, const char* name) {
  TORCH_CHECK(tensor.sizes() == sizes && tensor.scalar_type() == dtype && tensor.is_contiguous(), name,
              " must be a contiguous ", dtype, " tensor of shape ", sizes);
}

template <typename T>
const T* checked_data(const OptionalTensor& tensor, at::IntArrayRef sizes, const char* name) {
  if (!tensor) return nullptr;
  check_tensor(*tensor, sizes, c10::CppTypeToScalarType<T>::value, name);
  return tensor->const_data_ptr<T>();
}

inline const int64_t* checked_indices(const at::Tensor& tensor, at::IntArrayRef sizes, int64_t limit,
                                      const char* name) {
  const int64_t* data = checked_data<int64_t>(tensor, sizes, name);
  TORCH_CHECK(std::all_of(data, data + tensor.numel(), [=](int64_t i) { return 0 <= i && i < limit; }), name,
              " must be from 0 to ", limit - 1);
  return data;
}
