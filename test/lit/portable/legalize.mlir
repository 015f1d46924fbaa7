// RUN: smalti-opt %s --split-input-file --verify-execution --legalize-mosaic --check-mosaic=strict=true | FileCheck %s

// CHECK-LABEL: func.func @regroup
// CHECK-NOT:   vector<10x36xf32> to vector<36x10xf32>
// CHECK:       tpu.dynamic_gather {{.*}} -> vector<8x128xf32>
func.func @regroup(%x: memref<10x36xf32>, %out: memref<36x10xf32>) {
  %zero = arith.constant 0 : index
  %rows = vector.load %x[%zero, %zero] : memref<10x36xf32>, vector<10x36xf32>
  %columns = vector.shape_cast %rows : vector<10x36xf32> to vector<36x10xf32>
  vector.store %columns, %out[%zero, %zero] : memref<36x10xf32>, vector<36x10xf32>
  return
}

// -----

// CHECK-LABEL: func.func @add_bytes
// CHECK:       arith.addi {{.*}} : vector<32x128xi32>
func.func @add_bytes(%x: memref<32x128xi8>, %out: memref<32x128xi8>) {
  %zero = arith.constant 0 : index
  %bytes = vector.load %x[%zero, %zero] : memref<32x128xi8>, vector<32x128xi8>
  %sum = arith.addi %bytes, %bytes : vector<32x128xi8>
  vector.store %sum, %out[%zero, %zero] : memref<32x128xi8>, vector<32x128xi8>
  return
}
