// RUN: smalti-opt %s --load-pass-plugin %examples/forward_stores.py --split-input-file --forward-stores | FileCheck %s

// A store to other rows of the buffer does no harm.
// CHECK-LABEL: func.func @other_rows
// CHECK-COUNT-1: vector.load
// CHECK-NOT:   vector.load
func.func @other_rows(%in: memref<8x128xf32>, %out: memref<8x128xf32>, %a: memref<16x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %in[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  %n = arith.negf %x : vector<8x128xf32>
  %c8 = arith.constant 8 : index
  vector.store %n, %a[%c8, %c0] : memref<16x128xf32>, vector<8x128xf32>
  %y = vector.load %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  vector.store %y, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A store at an unknown row can overlap.
// CHECK-LABEL: func.func @unknown_row
// CHECK-COUNT-2: vector.load
// CHECK-NOT:   vector.load
func.func @unknown_row(%in: memref<8x128xf32>, %out: memref<8x128xf32>, %a: memref<16x128xf32>, %row: index) {
  %c0 = arith.constant 0 : index
  %x = vector.load %in[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  %n = arith.negf %x : vector<8x128xf32>
  vector.store %n, %a[%row, %c0] : memref<16x128xf32>, vector<8x128xf32>
  %y = vector.load %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  vector.store %y, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// So can a store through another view of the buffer.
// CHECK-LABEL: func.func @through_a_view
// CHECK-COUNT-2: vector.load
// CHECK-NOT:   vector.load
func.func @through_a_view(%in: memref<8x128xf32>, %out: memref<8x128xf32>, %a: memref<16x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %in[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  %n = arith.negf %x : vector<8x128xf32>
  %zero = arith.constant 0 : i32
  %four = arith.constant 4 : i32
  %view = tpu.memref_slice %a[%four, %zero] : memref<16x128xf32> -> memref<8x128xf32>
  vector.store %n, %view[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %y = vector.load %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  vector.store %y, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// So can a store inside a branch.
// CHECK-LABEL: func.func @in_a_branch
// CHECK-COUNT-2: vector.load
// CHECK-NOT:   vector.load
func.func @in_a_branch(%in: memref<8x128xf32>, %out: memref<8x128xf32>, %a: memref<16x128xf32>, %test: i1) {
  %c0 = arith.constant 0 : index
  %x = vector.load %in[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  %n = arith.negf %x : vector<8x128xf32>
  scf.if %test {
    vector.store %n, %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  }
  %y = vector.load %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  vector.store %y, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A DMA overwrites the buffer.
// CHECK-LABEL: func.func @dma_between
// CHECK-COUNT-2: vector.load
// CHECK-NOT:   vector.load
func.func @dma_between(%in: memref<8x128xf32>, %out: memref<8x128xf32>, %a: memref<16x128xf32>, %hbm: memref<16x128xf32, #tpu.memory_space<hbm>>, %sem: memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %in[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  tpu.enqueue_dma source(%hbm : memref<16x128xf32, #tpu.memory_space<hbm>>) target(%a : memref<16x128xf32>) target_semaphore(%sem : memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>)
  %y = vector.load %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  vector.store %y, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

// A DMA that started before the store can land after it.
// CHECK-LABEL: func.func @dma_in_flight
// CHECK-COUNT-2: vector.load
// CHECK-NOT:   vector.load
func.func @dma_in_flight(%in: memref<8x128xf32>, %out: memref<8x128xf32>, %a: memref<16x128xf32>, %hbm: memref<16x128xf32, #tpu.memory_space<hbm>>, %sem: memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %in[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  tpu.enqueue_dma source(%hbm : memref<16x128xf32, #tpu.memory_space<hbm>>) target(%a : memref<16x128xf32>) target_semaphore(%sem : memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>)
  vector.store %x, %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  %y = vector.load %a[%c0, %c0] : memref<16x128xf32>, vector<8x128xf32>
  vector.store %y, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}
