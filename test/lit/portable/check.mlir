// RUN: smalti-opt %s --split-input-file --verify-diagnostics --check-mosaic=target=v5e
// RUN: not smalti-opt %s --split-input-file --check-mosaic=strict=true 2>&1 | FileCheck %s

// CHECK: error: 'vector.shape_cast': no rule is known
func.func @regroup(%x: memref<10x36xf32>, %out: memref<36x10xf32>) {
  %zero = arith.constant 0 : index
  %rows = vector.load %x[%zero, %zero] : memref<10x36xf32>, vector<10x36xf32>
  // expected-warning @below {{no rule is known for this reshape}}
  %columns = vector.shape_cast %rows : vector<10x36xf32> to vector<36x10xf32>
  vector.store %columns, %out[%zero, %zero] : memref<36x10xf32>, vector<36x10xf32>
  return
}

// -----

func.func @add_bytes(%x: memref<32x128xi8>) {
  %zero = arith.constant 0 : index
  %bytes = vector.load %x[%zero, %zero] : memref<32x128xi8>, vector<32x128xi8>
  // expected-error @below {{a TPU adds only integers of 32 and 16 bits}}
  %sum = arith.addi %bytes, %bytes : vector<32x128xi8>
  vector.store %sum, %x[%zero, %zero] : memref<32x128xi8>, vector<32x128xi8>
  return
}
