// RUN: smalti-opt %s --split-input-file --infer-memref-layout --infer-vector-layout --insert-relayouts \
// RUN:   --apply-vector-layout --check-lowered | FileCheck %s

// What the rules for arithmetic emit. A vreg is 8 by 128 words.

// One op for each vreg.
// CHECK-LABEL: func.func @elementwise(
// CHECK-COUNT-4: math.exp %{{.*}} : vector<8x128xf32>
// CHECK-NOT:   math.exp
func.func @elementwise(%x_ref: memref<16x256xf32>, %out: memref<16x256xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<16x256xf32>, vector<16x256xf32>
  %r = math.exp %x : vector<16x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<16x256xf32>, vector<16x256xf32>
  return
}

// -----

// Bitwise ops on narrow integers work on whole words.
// CHECK-LABEL: func.func @bitwise(
// CHECK:       arith.xori {{.*}} : vector<8x128xi32>
// CHECK-NOT:   arith.xori
func.func @bitwise(%x_ref: memref<32x128xi8>, %y_ref: memref<32x128xi8>, %out: memref<32x128xi8>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  %y = vector.load %y_ref[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  %r = arith.xori %x, %y : vector<32x128xi8>
  vector.store %r, %out[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  return
}

// -----

// A bitcast between widths moves nothing.
// CHECK-LABEL: func.func @bitcast(
// CHECK:       %[[X:.*]] = tpu.load
// CHECK-NEXT:  %[[Y:.*]] = tpu.bitcast_vreg %[[X]] {{.*}} -> vector<8x128x2xbf16>
// CHECK-NEXT:  tpu.store {{.*}}%[[Y]]
func.func @bitcast(%x_ref: memref<8x128xi32>, %out: memref<16x128xbf16>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  %r = "tpu.bitcast"(%x) : (vector<8x128xi32>) -> vector<16x128xbf16>
  vector.store %r, %out[%c0, %c0] : memref<16x128xbf16>, vector<16x128xbf16>
  return
}

// -----

// Two vregs of f32 pack into one of bf16.
// CHECK-LABEL: func.func @narrow(
// CHECK:       %[[A:.*]] = tpu.load
// CHECK-NEXT:  %[[B:.*]] = tpu.load
// CHECK-NEXT:  tpu.pack_subelements %[[A]], %[[B]] {{.*}} -> vector<8x128x2xbf16>
// CHECK-NEXT:  tpu.store
func.func @narrow(%x_ref: memref<16x128xf32>, %out: memref<16x128xbf16>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  %r = arith.truncf %x : vector<16x128xf32> to vector<16x128xbf16>
  vector.store %r, %out[%c0, %c0] : memref<16x128xbf16>, vector<16x128xbf16>
  return
}

// -----

// One vreg of i8 unpacks into four of i32.
// CHECK-LABEL: func.func @widen(
// CHECK-COUNT-4: tpu.unpack_subelements {{.*}} -> vector<8x128xi32>
// CHECK-NOT:   tpu.unpack_subelements
func.func @widen(%x_ref: memref<32x128xi8>, %out: memref<32x128xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  %r = arith.extsi %x : vector<32x128xi8> to vector<32x128xi32>
  vector.store %r, %out[%c0, %c0] : memref<32x128xi32>, vector<32x128xi32>
  return
}

// -----

// Unpacking converts i8 to bf16 by itself.
// CHECK-LABEL: func.func @integers_to_bf16(
// CHECK-COUNT-2: tpu.unpack_subelements {{.*}} -> vector<8x128x2xbf16>
// CHECK-NOT:   sitofp
func.func @integers_to_bf16(%x_ref: memref<32x128xi8>, %out: memref<32x128xbf16>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  %r = "tpu.sitofp"(%x) {rounding_mode = #tpu.rounding_mode<to_nearest_even>} : (vector<32x128xi8>) -> vector<32x128xbf16>
  vector.store %r, %out[%c0, %c0] : memref<32x128xbf16>, vector<32x128xbf16>
  return
}

// -----

// Elementwise packing is the interleaved form.
// CHECK-LABEL: func.func @pack_elementwise(
// CHECK:       tpu.pack_subelements {{.*}}interleaved
func.func @pack_elementwise(%x_ref: memref<8x128xf32>, %y_ref: memref<8x128xf32>, %out: memref<8x128xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %r = "tpu.pack_elementwise"(%x, %y) {target_type = bf16} : (vector<8x128xf32>, vector<8x128xf32>) -> vector<8x128xi32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  return
}

// -----

// So is elementwise unpacking.
// CHECK-LABEL: func.func @unpack_elementwise(
// CHECK:       tpu.unpack_subelements {{.*}}interleaved
func.func @unpack_elementwise(%x_ref: memref<8x128xi32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  %r = "tpu.unpack_elementwise"(%x) {source_type = bf16, index = 1 : i32} : (vector<8x128xi32>) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// Only the vreg in which `row < 12` can go either way is compared.
// CHECK-LABEL: func.func @known_mask(
// CHECK:       arith.cmpi slt
// CHECK-NOT:   arith.cmpi
// CHECK:       arith.select
// CHECK-NOT:   arith.select
func.func @known_mask(%x_ref: memref<24x128xf32>, %y_ref: memref<24x128xf32>, %out: memref<24x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<24x128xf32>, vector<24x128xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<24x128xf32>, vector<24x128xf32>
  %row = "tpu.iota"() {dimensions = array<i32: 0>} : () -> vector<24x128xi32>
  %limit = arith.constant dense<12> : vector<24x128xi32>
  %mask = arith.cmpi slt, %row, %limit : vector<24x128xi32>
  %r = arith.select %mask, %x, %y : vector<24x128xi1>, vector<24x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<24x128xf32>, vector<24x128xf32>
  return
}

// -----

// A sum adds the vregs, and then reduces the lanes of the one that is left.
// CHECK-LABEL: func.func @sum(
// CHECK-COUNT-2: arith.addf
// CHECK-NEXT:  tpu.all_reduce {{.*}}dim = 1
// CHECK-NOT:   arith.addf
func.func @sum(%x_ref: memref<8x384xf32>, %out: memref<8x1xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x384xf32>, vector<8x384xf32>
  %zero = arith.constant dense<0.0> : vector<8xf32>
  %sum = vector.multi_reduction <add>, %x, %zero [1] : vector<8x384xf32> to vector<8xf32>
  %r = vector.shape_cast %sum : vector<8xf32> to vector<8x1xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x1xf32>, vector<8x1xf32>
  return
}

// -----

// `tpu.all_reduce` cannot multiply, so eight sublanes take three rotations.
// CHECK-LABEL: func.func @multiply_rows(
// CHECK-COUNT-3: tpu.dynamic_rotate {{.*}} dim 0
// CHECK-NEXT:  arith.mulf
// CHECK-NOT:   arith.mulf
func.func @multiply_rows(%x_ref: memref<8x128xf32>, %out: memref<1x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %one = arith.constant dense<1.0> : vector<128xf32>
  %all = vector.multi_reduction <mul>, %x, %one [0] : vector<8x128xf32> to vector<128xf32>
  %r = vector.shape_cast %all : vector<128xf32> to vector<1x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<1x128xf32>, vector<1x128xf32>
  return
}

// -----

// A matmul of 256 deep is two of the MXU's size, chained through the accumulator.
// CHECK-LABEL: func.func @matmul(
// CHECK:       %[[FIRST:.*]] = tpu.matmul {{.*}}smalti.matmul_flops = 262144
// CHECK-NEXT:  %[[VREG:.*]] = tpu.unroll_vectors %[[FIRST]]
// CHECK:       %[[SUM:.*]] = tpu.roll_vectors %[[VREG]]
// CHECK-NEXT:  tpu.matmul %{{.*}}, %{{.*}}, %[[SUM]]
// CHECK-NOT:   tpu.matmul
func.func @matmul(%x_ref: memref<8x256xf32>, %y_ref: memref<256x128xf32>, %sum_ref: memref<8x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<256x128xf32>, vector<256x128xf32>
  %sum = vector.load %sum_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %r = "tpu.matmul"(%x, %y, %sum) {transpose_lhs_hint = false} : (vector<8x256xf32>, vector<256x128xf32>, vector<8x128xf32>) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A scalar is broadcast into one vreg, which stands for all.
// CHECK-LABEL: func.func @splat(
// CHECK:       %[[X:.*]] = vector.broadcast %arg0 : f32 to vector<8x128xf32>
// CHECK-NOT:   vector.broadcast
// CHECK-COUNT-4: tpu.store {{.*}}%[[X]]
func.func @splat(%scalar: f32, %out: memref<16x256xf32>) {
  %c0 = arith.constant 0 : index
  %r = vector.broadcast %scalar : f32 to vector<16x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<16x256xf32>, vector<16x256xf32>
  return
}

// -----

// Each vreg of an iota is the first plus a constant.
// CHECK-LABEL: func.func @iota(
// CHECK:       %[[STEP:.*]] = arith.constant dense<128>
// CHECK:       %[[LANE:.*]] = tpu.iota
// CHECK-NEXT:  arith.addi %[[LANE]], %[[STEP]]
func.func @iota(%out: memref<8x256xi32>) {
  %c0 = arith.constant 0 : index
  %r = "tpu.iota"() {dimensions = array<i32: 1>} : () -> vector<8x256xi32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xi32>, vector<8x256xi32>
  return
}

// -----

// A constant that is no splat is computed from the lane number.
// CHECK-LABEL: func.func @constant(
// CHECK:       %[[TWO:.*]] = arith.constant dense<2>
// CHECK:       %[[LANE:.*]] = tpu.iota
// CHECK-NEXT:  arith.shli %[[LANE]], %[[TWO]]
func.func @constant(%out: memref<1x4xi32>) {
  %c0 = arith.constant 0 : index
  %r = arith.constant dense<[[0, 4, 8, 12]]> : vector<1x4xi32>
  vector.store %r, %out[%c0, %c0] : memref<1x4xi32>, vector<1x4xi32>
  return
}

// -----

// Random vregs are never shared.
// CHECK-LABEL: func.func @random_bits(
// CHECK-COUNT-2: tpu.prng_random_bits{{.*}} vector<8x128xi32>
// CHECK-NOT:   tpu.prng_random_bits
func.func @random_bits(%out: memref<16x128xi32>) {
  %c0 = arith.constant 0 : index
  %r = "tpu.prng_random_bits"() : () -> vector<16x128xi32>
  vector.store %r, %out[%c0, %c0] : memref<16x128xi32>, vector<16x128xi32>
  return
}

// -----

// A branch yields the vregs of its vector.
// CHECK-LABEL: func.func @branch(
// CHECK:       scf.if {{.*}} -> (vector<8x128xf32>, vector<8x128xf32>)
// CHECK-COUNT-2: scf.yield {{.*}} : vector<8x128xf32>, vector<8x128xf32>
func.func @branch(%x_ref: memref<16x128xf32>, %y_ref: memref<16x128xf32>, %flag: i1, %out: memref<16x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  %r = scf.if %flag -> vector<16x128xf32> {
    scf.yield %x : vector<16x128xf32>
  } else {
    scf.yield %y : vector<16x128xf32>
  }
  vector.store %r, %out[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  return
}
