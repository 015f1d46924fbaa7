// RUN: smalti-opt %s --cost-annotate | FileCheck %s
// RUN: smalti-opt %s --pass-pipeline='mosaic-layout-pipeline,cost-annotate' | FileCheck %s
// RUN: smalti-opt %s --mosaic-pipeline | smalti-opt --cost-pipeline | FileCheck %s

// At every stage a matmul counts 2 * 8 * 200 * 100 flops, without its padding, and takes two tiles.
// CHECK:      smalti.estimate = {bytes_accessed = 89600 : i64
// CHECK-SAME:   matmul_flops = 320000 : i64
// CHECK-SAME:   matrix = 2 : i64
// CHECK:      tpu.matmul {{.*}}smalti.cost = {
!x = memref<8x200xf32, #tpu.memory_space<vmem>>
!y = memref<200x100xf32, #tpu.memory_space<vmem>>
!out = memref<8x100xf32, #tpu.memory_space<vmem>>
func.func @matmul(%x_ref: !x, %y_ref: !y, %out_ref: !out) {
  %c0 = arith.constant 0 : index
  %zeros = arith.constant dense<0.0> : vector<8x100xf32>
  %x = vector.load %x_ref[%c0, %c0] : !x, vector<8x200xf32>
  %y = vector.load %y_ref[%c0, %c0] : !y, vector<200x100xf32>
  %z = "tpu.matmul"(%x, %y, %zeros) <{transpose_lhs_hint = false}>
      : (vector<8x200xf32>, vector<200x100xf32>, vector<8x100xf32>) -> vector<8x100xf32>
  vector.store %z, %out_ref[%c0, %c0] : !out, vector<8x100xf32>
  return
}
