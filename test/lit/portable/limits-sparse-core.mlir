// RUN: smalti-opt %s --split-input-file --verify-diagnostics -o %t \
// RUN:   --check-mosaic="target=v6e layout-passes=false tc-tiling=true"

// One kernel for each limit of the SparseCore. That on the layout passes is in limits-v6e.mlir.

// expected-error @below {{[sc-mesh]}}
func.func @mesh(%core: i32) attributes {
    tpu.core_type = #tpu.core_type<sc_scalar_subcore>, iteration_bounds = array<i64: 4>,
    dimension_semantics = [#tpu.dimension_semantics<core_parallel>]} {
  return
}

// -----

// expected-error @below {{[sc-vmem]}}
func.func @vmem(%ref: memref<8xf32>) attributes {tpu.core_type = #tpu.core_type<sc_vector_subcore>} {
  %large = memref.alloca() : memref<520x128xf32, #tpu.memory_space<vmem>>
  return
}

// -----

// expected-warning @below {{[sc-padding]}}
func.func @padding(%ref: memref<8xf32>) attributes {tpu.core_type = #tpu.core_type<sc_vector_subcore>} {
  %narrow = memref.alloca() : memref<1024x8xf32, #tpu.memory_space<vmem>>
  return
}

// -----

func.func @scalar(%ref: memref<8xf32>) attributes {tpu.core_type = #tpu.core_type<sc_scalar_subcore>} {
  %zero = arith.constant 0 : index
  // expected-error @below {{[sc-scalar]}}
  tpu.barrier barrier_id(%zero)
  return
}

// -----

func.func @type(%ref: memref<8xf64>) attributes {tpu.core_type = #tpu.core_type<sc_vector_subcore>} {
  %zero = arith.constant 0 : index
  // expected-error @below {{[sc-type]}}
  %ones = arith.constant dense<1.0> : vector<8xf64>
  vector.store %ones, %ref[%zero] : memref<8xf64>, vector<8xf64>
  return
}

// -----

func.func @shape(%ref: memref<16xf32>) attributes {tpu.core_type = #tpu.core_type<sc_vector_subcore>} {
  %zero = arith.constant 0 : index
  // expected-warning @below {{[sc-shape]}}
  %ones = arith.constant dense<1.0> : vector<16xf32>
  vector.store %ones, %ref[%zero] : memref<16xf32>, vector<16xf32>
  return
}

// -----

!halves = memref<8x128xbf16, #tpu.memory_space<hbm>>
!narrow = memref<8x64xf32, #tpu.memory_space<hbm>>
!semaphore = memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>

func.func @indirect(%halves: !halves, %narrow: !narrow, %semaphore: !semaphore)
    attributes {tpu.core_type = #tpu.core_type<sc_vector_subcore>} {
  %rows = arith.constant dense<0> : vector<8xi32>
  %a = memref.alloca() : memref<8x128xbf16, #tpu.memory_space<vmem>>
  %b = memref.alloca() : memref<8x64xf32, #tpu.memory_space<vmem>>
  // expected-error @below {{[sc-indirect-type]}}
  "tpu.enqueue_indirect_dma"(%halves, %a, %rows, %semaphore)
    : (!halves, memref<8x128xbf16, #tpu.memory_space<vmem>>, vector<8xi32>, !semaphore) -> ()
  // expected-warning @below {{[sc-row]}}
  "tpu.enqueue_indirect_dma"(%narrow, %b, %rows, %semaphore)
    : (!narrow, memref<8x64xf32, #tpu.memory_space<vmem>>, vector<8xi32>, !semaphore) -> ()
  return
}

// -----

!whole = memref<64xf32, #tpu.memory_space<hbm>>
!part = memref<8xf32, #tpu.memory_space<hbm>>
!semaphore = memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>

func.func @granule(%whole: !whole, %out: !part, %semaphore: !semaphore)
    attributes {tpu.core_type = #tpu.core_type<sc_vector_subcore>} {
  %three = arith.constant 3 : i32
  %part = tpu.memref_slice %whole[%three] : !whole -> !part
  // expected-warning @below {{[sc-granule]}}
  tpu.enqueue_dma source(%part : !part) target(%out : !part) target_semaphore(%semaphore : !semaphore)
  return
}
