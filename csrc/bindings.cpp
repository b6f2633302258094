#include <exception>
#include <limits>

#include "common/casters.h"
#include "cpu/machine.h"

#define KERNEL(name) module.def(#name, &fuseval::cpu::name, fuseval::WithoutGil())

// Calls task(0) to task(count - 1) on torch's own threads. Inside a task, torch's ops and our kernels run serially.
static void in_parallel(pybind11::handle task, fuseval::Index count) {
  std::exception_ptr failure;
  {
    pybind11::gil_scoped_release released;
    fuseval::cpu::parallel_for(count, std::numeric_limits<fuseval::Index>::max(), [&](fuseval::Index i) {
      pybind11::gil_scoped_acquire acquired;
      try {
        if (!failure) task(i);
      } catch (...) {
        failure = std::current_exception();
      }
    });
  }
  if (failure) std::rethrow_exception(failure);
}

PYBIND11_MODULE(FUSEVAL_MODULE, module) {
  module.def("in_parallel", &in_parallel);
  KERNEL(rk_stage);
  KERNEL(denormalize);
  KERNEL(field_stats);
  KERNEL(ensemble_stats);
  KERNEL(atomization);
  KERNEL(error_stats);
  KERNEL(copy);
  KERNEL(pointwise);
  KERNEL(pack);
  KERNEL(linear);
  KERNEL(pack_filters);
  KERNEL(convolution);
  KERNEL(depthwise);
  KERNEL(bmm);
  KERNEL(multiplies_bfloat16);
  KERNEL(moments);
  KERNEL(group_norm);
  KERNEL(layer_norm);
  KERNEL(attention);
  KERNEL(to_modes);
  KERNEL(from_modes);
  KERNEL(compress);
  KERNEL(row_program);
}
