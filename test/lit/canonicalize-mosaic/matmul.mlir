// RUN: smalti-opt %s --canonicalize-mosaic=target=v5e --split-input-file --verify-diagnostics | FileCheck %s --check-prefixes=CHECK,V5
// RUN: smalti-opt %s --canonicalize-mosaic=target=7x --split-input-file --verify-diagnostics | FileCheck %s --check-prefixes=CHECK,V7

// CHECK-LABEL: func.func @left_transposed
// CHECK:       tpu.transpose %{{.*}} -> vector<8x40xf32>
// CHECK:       tpu.matmul {{.*}}[1], [0], [0], [1], [0, 0, 1, 1]
func.func @left_transposed(%x: vector<40x8xf32>, %y: vector<40x16xf32>, %sum: vector<8x16xf32>) -> vector<8x16xf32> {
  %product = "tpu.matmul"(%x, %y, %sum) {dimension_numbers = #tpu.dot_dimension_numbers<[0], [0], [1], [1], [0, 1, 1, 1], [], []>, transpose_lhs_hint = false}
    : (vector<40x8xf32>, vector<40x16xf32>, vector<8x16xf32>) -> vector<8x16xf32>
  return %product : vector<8x16xf32>
}

// -----

// 7x has no integer matmul. Like Mosaic, this sums the products of bytes in f32.
// CHECK-LABEL: func.func @bytes
// V5:          tpu.matmul {{.*}}vector<32x2048xi8>
// V7:          tpu.matmul {{.*}}smalti.matmul_flops = 16777216{{.*}}vector<32x2048xbf16>
// CHECK-NOT:   tpu.matmul
func.func @bytes(%x: vector<32x2048xi8>, %y: vector<2048x128xi8>, %sum: vector<32x128xi32>) -> vector<32x128xi32> {
  %product = "tpu.matmul"(%x, %y, %sum) {dimension_numbers = #tpu.dot_dimension_numbers<[1], [0], [0], [1], [0, 0, 1, 1], [], []>, transpose_lhs_hint = false}
    : (vector<32x2048xi8>, vector<2048x128xi8>, vector<32x128xi32>) -> vector<32x128xi32>
  return %product : vector<32x128xi32>
}

// -----

func.func @wider_than_a_word(%x: vector<8x128xf64>) -> vector<8x128xf32> {
  // expected-error @below {{a kernel cannot compute with f64}}
  %narrow = arith.truncf %x : vector<8x128xf64> to vector<8x128xf32>
  return %narrow : vector<8x128xf32>
}
