#include "common/casters.h"
#include "cpu/kernels.h"

#define KERNEL(name) module.def(#name, &fuseval::cpu::name, fuseval::WithoutGil())

PYBIND11_MODULE(FUSEVAL_MODULE, module) {
  KERNEL(rk_stage);
  KERNEL(denormalize);
  KERNEL(field_stats);
  KERNEL(ensemble_stats);
  KERNEL(atomization);
  KERNEL(error_stats);
  KERNEL(pack);
  KERNEL(linear);
  KERNEL(pack_filters);
  KERNEL(convolution);
  KERNEL(bmm);
  KERNEL(group_norm);
  KERNEL(layer_norm);
  KERNEL(attention);
  KERNEL(row_program);
}
