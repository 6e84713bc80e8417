// The kernels that run plans. They are instantiated by element type, and know no algorithm.
// Each type is a unit of the build: ../../src/units.rs lists them.

#include "interpreter.cuh"
#include "ring.cuh"

namespace element {
using bytes = Bytes;
using packed = Packed;
using int64 = Long;
using f16 = Float<Half>;
using f32 = Float<Ieee<u32, float>>;
using f64 = Float<Ieee<u64, double>>;
using bf16 = Float<Bfloat>;
using e4m3 = Float<Float8<3>>;
using e5m2 = Float<Float8<2>>;
}  // namespace element

#define KERNELS(name)                                                                                                             \
  KERNEL(allfold_interpreter_##name, Launch, launch) { interpret<element::name>(launch); }                                        \
  KERNEL(allfold_all_pairs_##name, Rows, rows) { run_all_pairs<element::name, true>(rows.of_row[block_row()], grid_warp(), 0); } \
  KERNEL(allfold_series_##name, Series, series) { run_series<element::name>(series); }                                            \
  KERNEL(allfold_ring_##name, Rows, rows) { run_ring<element::name>(rows.of_row[block_row()]); }

// The build defines it as the `KERNELS` of its types.
INSTANCES
