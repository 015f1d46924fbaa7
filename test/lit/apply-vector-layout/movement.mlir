// RUN: smalti-opt %s --split-input-file --load-pass-plugin %S/Inputs/flip.py --infer-memref-layout --infer-vector-layout --insert-relayouts \
// RUN:   --apply-vector-layout --check-lowered | FileCheck %s

// What the rules for data movement emit. `math.exp` puts a vector in vregs, so that no load can do the moving.

// A reshape that keeps each vreg whole emits nothing.
// CHECK-LABEL: func.func @reshape(
// CHECK-COUNT-2: math.exp
// CHECK-NEXT:  tpu.store
// CHECK-NEXT:  tpu.store
func.func @reshape(%x_ref: memref<16x128xf32>, %out: memref<2x8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  %e = math.exp %x : vector<16x128xf32>
  %r = vector.shape_cast %e : vector<16x128xf32> to vector<2x8x128xf32>
  vector.store %r, %out[%c0, %c0, %c0] : memref<2x8x128xf32>, vector<2x8x128xf32>
  return
}

// -----

// A slice of lanes is one rotation.
// CHECK-LABEL: func.func @slice(
// CHECK:       %[[BY:.*]] = arith.constant 123 : i32
// CHECK:       tpu.dynamic_rotate %{{.*}} by %[[BY]] dim 1
// CHECK-NEXT:  tpu.store
func.func @slice(%x_ref: memref<8x128xf32>, %out: memref<8x100xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %e = math.exp %x : vector<8x128xf32>
  %r = "vector.extract_strided_slice"(%e) {offsets = [0, 5], sizes = [8, 100], strides = [1, 1]} : (vector<8x128xf32>) -> vector<8x100xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x100xf32>, vector<8x100xf32>
  return
}

// -----

// Two halves of a vreg are joined by a rotation and a select.
// CHECK-LABEL: func.func @concatenate(
// CHECK:       tpu.dynamic_rotate {{.*}} dim 1
// CHECK-NEXT:  %[[MASK:.*]] = tpu.create_mask
// CHECK-NEXT:  arith.select %[[MASK]]
// CHECK-NEXT:  tpu.store
func.func @concatenate(%x_ref: memref<8x64xf32>, %y_ref: memref<8x64xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x64xf32>, vector<8x64xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<8x64xf32>, vector<8x64xf32>
  %r = "tpu.concatenate"(%x, %y) {dimension = 1 : i32} : (vector<8x64xf32>, vector<8x64xf32>) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A column is broadcast by a gather from lane 0.
// CHECK-LABEL: func.func @broadcast(
// CHECK:       %[[ZERO:.*]] = arith.constant dense<0>
// CHECK:       tpu.dynamic_gather %{{.*}}[%[[ZERO]]]
// CHECK-NEXT:  tpu.store
func.func @broadcast(%x_ref: memref<8x1xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x1xf32>, vector<8x1xf32>
  %r = vector.broadcast %x : vector<8x1xf32> to vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// Fixed indices along the lanes are computed from an iota.
// CHECK-LABEL: func.func @static_gather(
// CHECK:       tpu.iota
// CHECK:       tpu.dynamic_gather
// CHECK-NEXT:  tpu.store
func.func @static_gather(%x_ref: memref<8x4xf32>, %out: memref<8x4xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x4xf32>, vector<8x4xf32>
  %r = "tpu.gather"(%x) {indices = array<i32: 3, 2, 1, 0>, dimension = 1 : i32} : (vector<8x4xf32>) -> vector<8x4xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x4xf32>, vector<8x4xf32>
  return
}

// -----

// A gather across two vregs gathers in each, and selects by the high bit of the index.
// CHECK-LABEL: func.func @dynamic_gather(
// CHECK-COUNT-2: tpu.dynamic_gather
// CHECK-NEXT:  arith.shrui
// CHECK-NEXT:  arith.cmpi eq
// CHECK-NEXT:  arith.select
func.func @dynamic_gather(%x_ref: memref<8x256xf32>, %at_ref: memref<8x256xi32>, %out: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  %at = vector.load %at_ref[%c0, %c0] : memref<8x256xi32>, vector<8x256xi32>
  %r = "tpu.dynamic_gather"(%x, %at) {dimensions = array<i32: 1>} : (vector<8x256xf32>, vector<8x256xi32>) -> vector<8x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  return
}

// -----

// An element is brought to the corner of a vreg, and taken from there.
// CHECK-LABEL: func.func @extract(
// CHECK:       %[[X:.*]] = tpu.dynamic_rotate {{.*}} dim 1
// CHECK-NEXT:  vector.extract %[[X]][0, 0]
func.func @extract(%x_ref: memref<8x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %one = vector.extract %x[0, 3] : f32 from vector<8x128xf32>
  %r = vector.broadcast %one : f32 to vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A roll across two vregs rotates each once, and joins them by selects.
// CHECK-LABEL: func.func @rotate(
// CHECK-COUNT-2: tpu.dynamic_rotate {{.*}} dim 1
// CHECK-NOT:   tpu.dynamic_rotate
// CHECK-COUNT-2: arith.select
// CHECK-NOT:   arith.select
func.func @rotate(%x_ref: memref<8x256xf32>, %out: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  %by = arith.constant 3 : i32
  %r = "tpu.dynamic_rotate"(%x, %by) {dimension = 1 : si32} : (vector<8x256xf32>, i32) -> vector<8x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  return
}

// -----

// A roll by a run-time amount rotates by a scalar that is computed from it.
// CHECK-LABEL: func.func @rotate_at_run_time(
// CHECK:       arith.subi %{{.*}}, %arg1
// CHECK:       tpu.dynamic_rotate {{.*}} dim 1
// CHECK-NEXT:  tpu.store
func.func @rotate_at_run_time(%x_ref: memref<8x128xf32>, %by: i32, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %r = "tpu.dynamic_rotate"(%x, %by) {dimension = 1 : si32} : (vector<8x128xf32>, i32) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// The mover does a small transpose.
// CHECK-LABEL: func.func @small_transpose(
// CHECK-NOT:   tpu.transpose
// CHECK:       tpu.{{dynamic_gather|broadcast_in_sublanes}}
// CHECK-NOT:   tpu.transpose
func.func @small_transpose(%x_ref: memref<2x2xf32>, %out: memref<2x2xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<2x2xf32>, vector<2x2xf32>
  %r = "tpu.transpose"(%x) {permutation = array<i64: 1, 0>} : (vector<2x2xf32>) -> vector<2x2xf32>
  vector.store %r, %out[%c0, %c0] : memref<2x2xf32>, vector<2x2xf32>
  return
}

// -----

// The transpose unit does a large one, a tile at a time.
// CHECK-LABEL: func.func @large_transpose(
// CHECK:       %[[TILE:.*]] = tpu.roll_vectors {{.*}} -> vector<128x128xf32>
// CHECK-NEXT:  %[[DONE:.*]] = tpu.transpose %[[TILE]]
// CHECK-NEXT:  tpu.unroll_vectors %[[DONE]]
// CHECK:       tpu.transpose
// CHECK-NOT:   tpu.transpose
func.func @large_transpose(%x_ref: memref<128x256xf32>, %out: memref<256x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<128x256xf32>, vector<128x256xf32>
  %r = "tpu.transpose"(%x) {permutation = array<i64: 1, 0>} : (vector<128x256xf32>) -> vector<256x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<256x128xf32>, vector<256x128xf32>
  return
}

// -----

// A plugin's op that reverses the rows is one choice of sublanes.
// CHECK-LABEL: func.func @index_map(
// CHECK:       %[[X:.*]] = math.exp
// CHECK-NEXT:  tpu.gather %[[X]]{{.*}}7, 6, 5, 4, 3, 2, 1, 0
// CHECK-NEXT:  tpu.store
func.func @index_map(%x_ref: memref<8x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %e = math.exp %x : vector<8x128xf32>
  %r = "test.flip"(%e) : (vector<8x128xf32>) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A strided load is one instruction for each vreg.
// CHECK-LABEL: func.func @strided_load(
// CHECK:       tpu.load {{.*}}sublane_stride{{[ =]+}}4
// CHECK-NEXT:  tpu.store
func.func @strided_load(%x_ref: memref<32x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %r = "tpu.strided_load"(%x_ref, %c0, %c0) {strides = array<i32: 4, 1>} : (memref<32x128xf32>, index, index) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A run-time offset of whole tiles becomes a slice of the buffer.
// CHECK-LABEL: func.func @aligned_load(
// CHECK:       %[[PART:.*]] = tpu.memref_slice %arg0
// CHECK-NEXT:  tpu.load %[[PART]]
// CHECK-NEXT:  tpu.store
func.func @aligned_load(%x_ref: memref<64x128xf32>, %tile: index, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %row = arith.muli %tile, %c8 : index
  %r = vector.load %x_ref[%row, %c0] : memref<64x128xf32>, vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// Any other run-time lane offset loads one more vreg, rotates both and selects.
// CHECK-LABEL: func.func @unaligned_load(
// CHECK:       arith.minsi
// CHECK-COUNT-2: tpu.load
// CHECK-COUNT-2: tpu.dynamic_rotate {{.*}} dim 1
// CHECK:       arith.select
// CHECK-NEXT:  tpu.store
func.func @unaligned_load(%x_ref: memref<8x512xf32>, %lane: index, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %r = vector.load %x_ref[%c0, %lane] : memref<8x512xf32>, vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A store of some lanes has a mask.
// CHECK-LABEL: func.func @partial_store(
// CHECK:       %[[MASK:.*]] = tpu.create_mask
// CHECK-NEXT:  tpu.store {{.*}} masked %[[MASK]]
func.func @partial_store(%x_ref: memref<8x100xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x100xf32>, vector<8x100xf32>
  vector.store %x, %out[%c0, %c0] : memref<8x128xf32>, vector<8x100xf32>
  return
}
