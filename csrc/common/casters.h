// Lets pybind11 take torch tensors as addresses, without linking to torch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/array.h"

namespace fuseval {

inline void* address(pybind11::handle tensor) {
  static const pybind11::handle name = PyUnicode_InternFromString("data_ptr");
  return tensor.is_none() ? nullptr : PyLong_AsVoidPtr(tensor.attr(name)().ptr());
}

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

}  // namespace fuseval

namespace pybind11::detail {

template <class T>
struct type_caster<fuseval::Pointer<T>> {
  PYBIND11_TYPE_CASTER(fuseval::Pointer<T>, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    value.data = static_cast<T*>(fuseval::address(tensor));
    return true;
  }
};

template <>
struct type_caster<fuseval::Array> {
  PYBIND11_TYPE_CASTER(fuseval::Array, const_name("Tensor"));

  bool load(handle tensor, bool) {
    static const handle name = PyUnicode_InternFromString("dtype");
    static const auto dtype = [](const char* n) { return object(module_::import("torch").attr(n)).release(); };
    static const handle known[] = {dtype("float32"), dtype("float64"), dtype("float16"), dtype("bfloat16")};
    const object own = tensor.attr(name);
    for (int i = 0; i < 4; ++i) {
      if (!own.is(known[i])) continue;
      value = {fuseval::address(tensor), fuseval::Type(i)};
      return true;
    }
    return false;
  }
};

}  // namespace pybind11::detail
