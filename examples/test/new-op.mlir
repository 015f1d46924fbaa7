// DEFINE: %{opt} = smalti-opt %s --load-pass-plugin %S/../new_op.py
// RUN: %{opt} --fuse-softplus --mosaic-pipeline --check-lowered --verify-execution -o %t
// RUN: FileCheck %s < %t
// RUN: smalti-opt %t --load-pass-plugin %S/../new_op.py | FileCheck %s
// RUN: %{opt} --cost-annotate | FileCheck %s --check-prefix=BEFORE
// RUN: %{opt} --fuse-softplus --cost-annotate | FileCheck %s --check-prefix=AFTER

// One vreg of bf16 is widened into two, and each takes one op.
// CHECK-NOT:     math.
// CHECK-COUNT-2: "my.softplus"(%{{.*}}) : (vector<8x128xf32>) -> vector<8x128xf32>
// CHECK-NOT:     math.

// BEFORE: transcendentals = 4096
// AFTER:  transcendentals = 2048
func.func @kernel(%in: memref<16x128xbf16>, %out: memref<16x128xf32>) {
  %0 = arith.constant 0 : index
  %narrow = vector.load %in[%0, %0] : memref<16x128xbf16>, vector<16x128xbf16>
  %x = arith.extf %narrow : vector<16x128xbf16> to vector<16x128xf32>
  %exp = math.exp %x : vector<16x128xf32>
  %y = math.log1p %exp : vector<16x128xf32>
  vector.store %y, %out[%0, %0] : memref<16x128xf32>, vector<16x128xf32>
  return
}
