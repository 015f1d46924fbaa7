// RUN: smalti-opt %s --split-input-file --verify-diagnostics -o %t \
// RUN:   --check-mosaic="target=v6e try-fixes=false layout-passes=true"

func.func @stochastic_type(%x_ref: memref<8x128xf32>, %y_ref: memref<8x128xi32>, %out: memref<8x128xf4E2M1FN>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  // expected-warning @below {{[stochastic-type]}}
  %r = "tpu.stochastic_convert"(%x, %y) : (vector<8x128xf32>, vector<8x128xi32>) -> vector<8x128xf4E2M1FN>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf4E2M1FN>, vector<8x128xf4E2M1FN>
  return
}

// -----

func.func @dma_semaphore(%in: memref<4x4x4x4x16x128xf32, #tpu.memory_space<hbm>>, %buffer: memref<2x2x2x2x8x128xf32>, %sem: memref<!tpu.semaphore, #tpu.memory_space<semaphore_mem>>) {
  %zero = arith.constant 0 : i32
  %part = tpu.memref_slice %in[%zero, %zero, %zero, %zero, %zero, %zero] : memref<4x4x4x4x16x128xf32, #tpu.memory_space<hbm>> -> memref<2x2x2x2x8x128xf32, #tpu.memory_space<hbm>>
  // expected-error @below {{[dma-semaphore]}}
  tpu.enqueue_dma source(%part : memref<2x2x2x2x8x128xf32, #tpu.memory_space<hbm>>) target(%buffer : memref<2x2x2x2x8x128xf32>) target_semaphore(%sem : memref<!tpu.semaphore, #tpu.memory_space<semaphore_mem>>)
  return
}

// -----

func.func @sparse_core_layout(%ref: memref<8xi32>) attributes {tpu.core_type = #tpu.core_type<sc_vector_subcore>} {
  %zeros = arith.constant dense<0> : vector<8xi32>
  // expected-warning @below {{[sc-layout]}}
  "tpu.vector_store_idx"(%zeros, %ref, %zeros) <{operandSegmentSizes = array<i32: 1, 1, 1, 0>}>
    : (vector<8xi32>, memref<8xi32>, vector<8xi32>) -> ()
  return
}
