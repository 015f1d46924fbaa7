// RUN: smalti-opt %s --prefetch-dmas --canonicalize --verify-execution | FileCheck %s --check-prefix=AHEAD
// RUN: smalti-opt %s --unroll-loops=factor=2 --canonicalize --verify-execution | FileCheck %s --check-prefix=UNROLLED

// The target and a new semaphore have two slots. Each iteration starts the next copy, and then waits for its own.
// AHEAD:      func.func @fetch({{.*}}memref<2x8x128xf32>{{.*}}memref<2x!tpu.dma_semaphore
// AHEAD-SAME:   scratch_operands = 3
// AHEAD:        tpu.enqueue_dma
// AHEAD:        scf.for %[[I:.*]] = %c0
// AHEAD:          %[[NEXT:.*]] = arith.addi %[[I]], %c1
// AHEAD:          scf.if
// AHEAD:            tpu.memref_slice %arg0[%[[NEXT]], %c0
// AHEAD:            tpu.enqueue_dma
// AHEAD-NOT:      tpu.enqueue_dma
// AHEAD:          tpu.wait_dma

// Four of the five iterations run in pairs.
// UNROLLED:         scf.for %{{.*}} = %c0{{.*}} to %c4{{.*}} step %c2
// UNROLLED-COUNT-2:   vector.store
// UNROLLED-NEXT:    }
// UNROLLED:         vector.store
!far = memref<5x8x128xf32, #tpu.memory_space<any>>
!slab = memref<1x8x128xf32, #tpu.memory_space<any>>
!rows = memref<8x128xf32, #tpu.memory_space<any>>
!semaphore = memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>
func.func @fetch(%in: !far, %out: memref<5x8x128xf32>, %landing: memref<8x128xf32>, %arrived: !semaphore)
    attributes {scratch_operands = 2 : i64} {
  %at0 = arith.constant 0 : index
  %0 = arith.constant 0 : i32
  %1 = arith.constant 1 : i32
  %5 = arith.constant 5 : i32
  scf.for %i = %0 to %5 step %1 : i32 {
    %slab = tpu.memref_slice %in[%i, %0, %0] : !far -> !slab
    %rows = tpu.memref_squeeze %slab : !slab -> !rows
    tpu.enqueue_dma source(%rows : !rows) target(%landing : memref<8x128xf32>) target_semaphore(%arrived : !semaphore)
    tpu.wait_dma2 semaphore(%arrived : !semaphore) src(%rows : !rows) dst(%landing : memref<8x128xf32>)
    %x = vector.load %landing[%at0, %at0] : memref<8x128xf32>, vector<8x128xf32>
    %y = vector.shape_cast %x : vector<8x128xf32> to vector<1x8x128xf32>
    %at = arith.index_cast %i : i32 to index
    vector.store %y, %out[%at, %at0, %at0] : memref<5x8x128xf32>, vector<1x8x128xf32>
  }
  return
}
