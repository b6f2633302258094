#include "common/casters.h"
#include "cuda/kernels.h"

PYBIND11_MODULE(_C_cuda, module) {
  module.def("atomization", &fuseval::cuda::atomization, fuseval::WithoutGil());
  module.def("error_stats", &fuseval::cuda::error_stats, fuseval::WithoutGil());
}
