// RUN: smalti-opt %s --split-input-file --verify-execution --legalize-mosaic --check-mosaic=strict=true | FileCheck %s

// One kernel for each step of legalize-mosaic. Those for stores are in stores.mlir.
// A kernel that today's compiler accepts is left alone, so a few have a second op that needs a rewrite.

// CHECK-LABEL: func.func @emulate
// CHECK-NOT:   math.expm1
// CHECK:       math.tanh
func.func @emulate(%x_ref: memref<8x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %r = math.expm1 %x : vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// CHECK-LABEL: func.func @plain_operands
// CHECK:       tpu.concatenate
// CHECK:       vector.extract_strided_slice
func.func @plain_operands(%x_ref: memref<32x1xf32>, %out: memref<24x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<32x1xf32>, vector<32x1xf32>
  %wide = vector.broadcast %x : vector<32x1xf32> to vector<32x256xf32>
  %e = math.exp %wide : vector<32x256xf32>
  %r = "vector.extract_strided_slice"(%e) {offsets = [0, 128], sizes = [24, 128], strides = [1, 1]}
      : (vector<32x256xf32>) -> vector<24x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<24x128xf32>, vector<24x128xf32>
  return
}

// -----

// CHECK-LABEL: func.func @move_words
// CHECK:       arith.extsi {{.*}} to vector<10x36xi32>
// CHECK:       tpu.dynamic_gather {{.*}} -> vector<8x128xi32>
func.func @move_words(%x_ref: memref<10x36xbf16>, %out: memref<36x10xbf16>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<10x36xbf16>, vector<10x36xbf16>
  %r = vector.shape_cast %x : vector<10x36xbf16> to vector<36x10xbf16>
  vector.store %r, %out[%c0, %c0] : memref<36x10xbf16>, vector<36x10xbf16>
  return
}

// -----

// CHECK-LABEL: func.func @gather_in_tiles
// CHECK-COUNT-4: tpu.dynamic_gather {{.*}} -> vector<8x128x
func.func @gather_in_tiles(%x_ref: memref<8x256xf32>, %y_ref: memref<8x256xi32>, %out: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<8x256xi32>, vector<8x256xi32>
  %r = "tpu.dynamic_gather"(%x, %y) {dimensions = array<i32: 1>} : (vector<8x256xf32>, vector<8x256xi32>) -> vector<8x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  return
}

// -----

// CHECK-LABEL: func.func @constant_in_tiles
// CHECK-NOT:   dense<{{\[\[}}
// CHECK:       tpu.iota
func.func @constant_in_tiles(%out: memref<2x2xi32>) {
  %c0 = arith.constant 0 : index
  %r = arith.constant dense<[[1, 2], [3, 4]]> : vector<2x2xi32>
  vector.store %r, %out[%c0, %c0] : memref<2x2xi32>, vector<2x2xi32>
  return
}

// -----

// CHECK-LABEL: func.func @scalar_bitwise
// CHECK:       arith.xori {{.*}} : i32
func.func @scalar_bitwise(%ref: memref<4xi8, #tpu.memory_space<smem>>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %x = memref.load %ref[%c0] : memref<4xi8, #tpu.memory_space<smem>>
  %y = memref.load %ref[%c1] : memref<4xi8, #tpu.memory_space<smem>>
  %r = arith.xori %x, %y : i8
  memref.store %r, %ref[%c0] : memref<4xi8, #tpu.memory_space<smem>>
  return
}

// -----

// CHECK-LABEL: func.func @compare
// CHECK:       arith.cmpi eq, {{.*}} : vector<128x128xi32>
func.func @compare(%x_ref: memref<128x128xi2>, %y_ref: memref<128x128xi2>, %out: memref<128x128xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<128x128xi2>, vector<128x128xi2>
  %y = vector.load %y_ref[%c0, %c0] : memref<128x128xi2>, vector<128x128xi2>
  %mask = arith.cmpi eq, %x, %y : vector<128x128xi2>
  %bytes = arith.extsi %x : vector<128x128xi2> to vector<128x128xi32>
  %zeros = arith.constant dense<0> : vector<128x128xi32>
  %r = arith.select %mask, %bytes, %zeros : vector<128x128xi1>, vector<128x128xi32>
  vector.store %r, %out[%c0, %c0] : memref<128x128xi32>, vector<128x128xi32>
  return
}

// -----

// CHECK-LABEL: func.func @select
// CHECK:       arith.select {{.*}}vector<1024xi32>
func.func @select(%x_ref: memref<1024xi8>, %y_ref: memref<1024xi8>, %z_ref: memref<1024xi32>, %out: memref<1024xi8>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0] : memref<1024xi8>, vector<1024xi8>
  %y = vector.load %y_ref[%c0] : memref<1024xi8>, vector<1024xi8>
  %z = vector.load %z_ref[%c0] : memref<1024xi32>, vector<1024xi32>
  %zeros = arith.constant dense<0> : vector<1024xi32>
  %mask = arith.cmpi slt, %z, %zeros : vector<1024xi32>
  %r = arith.select %mask, %x, %y : vector<1024xi1>, vector<1024xi8>
  %low, %high = arith.mului_extended %z, %z : vector<1024xi32>
  vector.store %high, %z_ref[%c0] : memref<1024xi32>, vector<1024xi32>
  vector.store %r, %out[%c0] : memref<1024xi8>, vector<1024xi8>
  return
}

// -----

// CHECK-LABEL: func.func @unsigned
// CHECK:       arith.shrui
// CHECK-COUNT-2: sitofp
func.func @unsigned(%x_ref: memref<8x128xi32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  %float = "tpu.uitofp"(%x) {rounding_mode = #tpu.rounding_mode<to_nearest_even>} : (vector<8x128xi32>) -> vector<8x128xf32>
  %r = math.expm1 %float : vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// CHECK-LABEL: func.func @iota
// CHECK:       tpu.iota {{.*}} : vector<1x128xi32>
func.func @iota(%out: memref<128xi32>) {
  %c0 = arith.constant 0 : index
  %r = "tpu.iota"() {dimensions = array<i32: 0>} : () -> vector<128xi32>
  vector.store %r, %out[%c0] : memref<128xi32>, vector<128xi32>
  return
}

// -----

// CHECK-LABEL: func.func @random_bits
// CHECK:       tpu.prng_random_bits{{.*}}vector<1x128xi32>
// CHECK-NOT:   tpu.prng_random_bits
func.func @random_bits(%out: memref<128xi32>) {
  %c0 = arith.constant 0 : index
  %seed = arith.constant 1 : i32
  "tpu.prng_set_seed_32"(%seed) : (i32) -> ()
  %r = "tpu.prng_random_bits"() : () -> vector<128xi32>
  vector.store %r, %out[%c0] : memref<128xi32>, vector<128xi32>
  return
}

// -----

// CHECK-LABEL: func.func @load
// CHECK:       vector.load {{.*}} vector<16x256xf32>
// CHECK:       tpu.dynamic_rotate
func.func @load(%out: memref<8x256xf32>, %at: memref<1xi32, #tpu.memory_space<smem>>, %ref: memref<32x256xf32>) {
  %c0 = arith.constant 0 : index
  %given = memref.load %at[%c0] : memref<1xi32, #tpu.memory_space<smem>>
  %seven = arith.constant 7 : i32
  %i = arith.andi %given, %seven : i32
  %row = arith.index_cast %i : i32 to index
  %r = vector.load %ref[%row, %c0] : memref<32x256xf32>, vector<8x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  return
}

// -----

// CHECK-LABEL: func.func @strided_load
// CHECK-NOT:   tpu.strided_load
// CHECK:       tpu.dynamic_gather
func.func @strided_load(%out: memref<8x128xf32>, %ref: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  %r = "tpu.strided_load"(%ref, %c0, %c0) {strides = array<i32: 1, 2>} : (memref<8x256xf32>, index, index) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// CHECK-LABEL: func.func @load_through_a_view
// CHECK:       vector.load {{.*}} vector<8x256xf32>
func.func @load_through_a_view(%out: memref<16x128xf32>, %ref: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  %view = tpu.memref_reshape %ref : memref<8x256xf32> -> memref<16x128xf32>
  %r = vector.load %view[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  return
}

// -----

// CHECK-LABEL: func.func @reduce_by_halves
// CHECK-NOT:   vector.multi_reduction
// CHECK-COUNT-7: arith.muli
func.func @reduce_by_halves(%x_ref: memref<8x128xi32>, %out: memref<8xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  %ones = arith.constant dense<1> : vector<8xi32>
  %r = vector.multi_reduction <mul>, %x, %ones [1] : vector<8x128xi32> to vector<8xi32>
  vector.store %r, %out[%c0] : memref<8xi32>, vector<8xi32>
  return
}

// -----

// CHECK-LABEL: func.func @matmul
// CHECK-COUNT-2: arith.extf
// CHECK:       tpu.matmul{{.*}}vector<128x128xf32>
func.func @matmul(%x_ref: memref<16x128xbf16>, %y_ref: memref<128x128xbf16>, %out: memref<16x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<16x128xbf16>, vector<16x128xbf16>
  %y = vector.load %y_ref[%c0, %c0] : memref<128x128xbf16>, vector<128x128xbf16>
  %zeros = arith.constant dense<0.0> : vector<16x128xf32>
  %r = "tpu.matmul"(%x, %y, %zeros) {dimension_numbers = #tpu.dot_dimension_numbers<[1], [0], [0], [1], [0, 0, 1, 1], [], []>, transpose_lhs_hint = false, precision = #tpu.contract_precision<fp32>}
      : (vector<16x128xbf16>, vector<128x128xbf16>, vector<16x128xf32>) -> vector<16x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  return
}

// -----

// CHECK-LABEL: func.func @carry
// CHECK:       scf.for {{.*}} -> (vector<8x128xi32>)
func.func @carry(%x_ref: memref<8x128xi32>, %y_ref: memref<8x128xi32>, %out: memref<8x128xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  %y = vector.load %y_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %first = arith.cmpi slt, %x, %y : vector<8x128xi32>
  %other = arith.cmpi eq, %x, %y : vector<8x128xi32>
  %last = scf.for %i = %c0 to %c3 step %c1 iter_args(%mask = %first) -> vector<8x128xi1> {
    %next = arith.xori %mask, %other : vector<8x128xi1>
    scf.yield %next : vector<8x128xi1>
  }
  %r = arith.select %last, %x, %y : vector<8x128xi1>, vector<8x128xi32>
  %c = arith.constant dense<[[1, 2], [3, 4]]> : vector<2x2xi32>
  vector.store %c, %x_ref[%c0, %c0] : memref<8x128xi32>, vector<2x2xi32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  return
}
