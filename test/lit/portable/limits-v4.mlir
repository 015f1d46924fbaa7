// RUN: smalti-opt %s --split-input-file --verify-diagnostics --check-mosaic="target=v4 try-fixes=false" -o %t

// One kernel for each limit of the portable subset. Those that a v4 cannot show are in limits-v6e.mlir.

func.func @pallas(%ref: memref<8x128xf32>) {
  // expected-error @below {{[pallas]}}
  %start = arith.constant {smalti.refused = "cumsum", smalti.refusal = "pallas"} 0 : i32
  %end = arith.constant {smalti.resumed} 0 : i32
  return
}

// -----

func.func @unknown(%ref: memref<8x128xf32>) {
  // expected-error @below {{[unknown]}}
  %start = arith.constant {smalti.refused = "cumsum", smalti.refusal = "unknown"} 0 : i32
  %end = arith.constant {smalti.resumed} 0 : i32
  return
}

// -----

func.func @wrong_value(%ref: memref<8x128xf32>) {
  // expected-warning @below {{[wrong-value]}}
  %start = arith.constant {smalti.refused = "cumsum", smalti.refusal = "wrong-value"} 0 : i32
  %end = arith.constant {smalti.resumed} 0 : i32
  return
}

// -----

// expected-error @below {{[vmem]}}
func.func @vmem(%ref: memref<8192x1024xf32>) {
  
  return
}

// -----

// expected-warning @below {{[spills]}}
func.func @spills(%x_ref: memref<1024x1920xf32>, %out: memref<1024x1920xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<1024x1920xf32>, vector<1024x1920xf32>
  %e = math.exp %x : vector<1024x1920xf32>
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %r = scf.for %i = %c0 to %c4 step %c1 iter_args(%carried = %e) -> vector<1024x1920xf32> {
    %next = arith.mulf %carried, %e : vector<1024x1920xf32>
    scf.yield %next : vector<1024x1920xf32>
  }
  vector.store %r, %out[%c0, %c0] : memref<1024x1920xf32>, vector<1024x1920xf32>
  return
}

// -----

// expected-error @below {{[smem]}}
func.func @smem(%ref: memref<1048576xi32, #tpu.memory_space<smem>>) {
  
  return
}

// -----

func.func @dma(%in: memref<64x256xf32, #tpu.memory_space<hbm>>, %buffer: memref<8x256xf32>, %sem: memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>) {
  %zero = arith.constant 0 : i32
  %three = arith.constant 3 : i32
  %part = tpu.memref_slice %in[%three, %zero] : memref<64x256xf32, #tpu.memory_space<hbm>> -> memref<8x256xf32, #tpu.memory_space<hbm>>
  // expected-error @below {{[dma]}}
  tpu.enqueue_dma source(%part : memref<8x256xf32, #tpu.memory_space<hbm>>) target(%buffer : memref<8x256xf32>) target_semaphore(%sem : memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>)
  return
}

// -----

func.func @dma_offset(%in: memref<64x256xf32, #tpu.memory_space<hbm>>, %buffer: memref<8x256xf32>, %sem: memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>, %i: i32) {
  %zero = arith.constant 0 : i32
  %part = tpu.memref_slice %in[%i, %zero] : memref<64x256xf32, #tpu.memory_space<hbm>> -> memref<8x256xf32, #tpu.memory_space<hbm>>
  // expected-warning @below {{[dma-offset]}}
  tpu.enqueue_dma source(%part : memref<8x256xf32, #tpu.memory_space<hbm>>) target(%buffer : memref<8x256xf32>) target_semaphore(%sem : memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>)
  return
}

// -----

func.func @dma_width(%in: memref<64x100xf32, #tpu.memory_space<hbm>>, %buffer: memref<8x100xf32>, %sem: memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>) {
  %zero = arith.constant 0 : i32
  %part = tpu.memref_slice %in[%zero, %zero] : memref<64x100xf32, #tpu.memory_space<hbm>> -> memref<8x100xf32, #tpu.memory_space<hbm>>
  // expected-warning @below {{[dma-width]}}
  tpu.enqueue_dma source(%part : memref<8x100xf32, #tpu.memory_space<hbm>>) target(%buffer : memref<8x100xf32>) target_semaphore(%sem : memref<!tpu.dma_semaphore, #tpu.memory_space<semaphore_mem>>)
  return
}

// -----

func.func @narrowest(%x_ref: memref<128x128xi2>, %out: memref<128x128xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<128x128xi2>, vector<128x128xi2>
  // expected-warning @below {{[narrowest]}}
  %r = arith.extsi %x : vector<128x128xi2> to vector<128x128xi32>
  vector.store %r, %out[%c0, %c0] : memref<128x128xi32>, vector<128x128xi32>
  return
}

// -----

func.func @type(%ref: memref<16x128xf16>, %out: memref<16x128xi16>) {
  %c0 = arith.constant 0 : index
  // expected-error @below {{[type]}}
  %x = vector.load %ref[%c0, %c0] : memref<16x128xf16>, vector<16x128xf16>
  %r = arith.bitcast %x : vector<16x128xf16> to vector<16x128xi16>
  vector.store %r, %out[%c0, %c0] : memref<16x128xi16>, vector<16x128xi16>
  return
}

// -----

func.func @rare_type(%x_ref: memref<8x128xf32>, %out: memref<8x128xf4E2M1FN>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  // expected-warning @below {{[rare-type]}}
  %r = arith.truncf %x : vector<8x128xf32> to vector<8x128xf4E2M1FN>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf4E2M1FN>, vector<8x128xf4E2M1FN>
  return
}

// -----

func.func @narrow_add(%x_ref: memref<32x128xi8>, %out: memref<32x128xi8>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  // expected-error @below {{[narrow-add]}}
  %r = arith.addi %x, %x : vector<32x128xi8>
  vector.store %r, %out[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  return
}

// -----

func.func @narrow_scalar(%ref: memref<4xi8, #tpu.memory_space<smem>>) {
  %c0 = arith.constant 0 : index
  %x = memref.load %ref[%c0] : memref<4xi8, #tpu.memory_space<smem>>
  // expected-error @below {{[narrow-scalar]}}
  %r = arith.muli %x, %x : i8
  memref.store %r, %ref[%c0] : memref<4xi8, #tpu.memory_space<smem>>
  return
}

// -----

func.func @lane_stride(%out: memref<8x128xf32>, %ref: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  // expected-error @below {{[lane-stride]}}
  %r = "tpu.strided_load"(%ref, %c0, %c0) {strides = array<i32: 1, 2>} : (memref<8x256xf32>, index, index) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

func.func @product_type(%x_ref: memref<32x128xi8>, %y_ref: memref<128x128xi8>, %out: memref<32x128xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<32x128xi8>, vector<32x128xi8>
  %y = vector.load %y_ref[%c0, %c0] : memref<128x128xi8>, vector<128x128xi8>
  %zeros = arith.constant dense<0> : vector<32x128xi32>
  // expected-error @below {{[product-type]}}
  %r = "tpu.matmul"(%x, %y, %zeros) {dimension_numbers = #tpu.dot_dimension_numbers<[1], [0], [0], [1], [0, 0, 1, 1], [], []>, transpose_lhs_hint = false}
      : (vector<32x128xi8>, vector<128x128xi8>, vector<32x128xi32>) -> vector<32x128xi32>
  vector.store %r, %out[%c0, %c0] : memref<32x128xi32>, vector<32x128xi32>
  return
}

// -----

func.func @precision(%x_ref: memref<16x128xbf16>, %y_ref: memref<128x128xbf16>, %out: memref<16x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<16x128xbf16>, vector<16x128xbf16>
  %y = vector.load %y_ref[%c0, %c0] : memref<128x128xbf16>, vector<128x128xbf16>
  %zeros = arith.constant dense<0.0> : vector<16x128xf32>
  // expected-error @below {{[precision]}}
  %r = "tpu.matmul"(%x, %y, %zeros) {dimension_numbers = #tpu.dot_dimension_numbers<[1], [0], [0], [1], [0, 0, 1, 1], [], []>, transpose_lhs_hint = false, precision = #tpu.contract_precision<fp32>}
      : (vector<16x128xbf16>, vector<128x128xbf16>, vector<16x128xf32>) -> vector<16x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  return
}

// -----

func.func @matmul_types(%x_ref: memref<16x128xbf16>, %y_ref: memref<128x128xbf16>, %out: memref<16x128xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<16x128xbf16>, vector<16x128xbf16>
  %y = vector.load %y_ref[%c0, %c0] : memref<128x128xbf16>, vector<128x128xbf16>
  %zeros = arith.constant dense<0> : vector<16x128xi32>
  // expected-warning @below {{[matmul-types]}}
  %r = "tpu.matmul"(%x, %y, %zeros) {dimension_numbers = #tpu.dot_dimension_numbers<[1], [0], [0], [1], [0, 0, 1, 1], [], []>, transpose_lhs_hint = false}
      : (vector<16x128xbf16>, vector<128x128xbf16>, vector<16x128xi32>) -> vector<16x128xi32>
  vector.store %r, %out[%c0, %c0] : memref<16x128xi32>, vector<16x128xi32>
  return
}

// -----

func.func @stochastic(%x_ref: memref<8x128xf32>, %y_ref: memref<8x128xi32>, %out: memref<8x128xbf16>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  // expected-error @below {{[stochastic]}}
  %r = "tpu.stochastic_convert"(%x, %y) : (vector<8x128xf32>, vector<8x128xi32>) -> vector<8x128xbf16>
  vector.store %r, %out[%c0, %c0] : memref<8x128xbf16>, vector<8x128xbf16>
  return
}

// -----

func.func @op(%x_ref: memref<8x128xf32>, %y_ref: memref<4x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<4x128xf32>, vector<4x128xf32>
  // expected-warning @below {{[op]}}
  %r = "vector.insert_strided_slice"(%y, %x) {offsets = [2, 0], strides = [1, 1]} : (vector<4x128xf32>, vector<8x128xf32>) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

func.func @emulated(%x_ref: memref<8x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  // expected-warning @below {{[emulated]}}
  %r = math.expm1 %x : vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

func.func @narrow(%out: memref<8x128xi4>) {
  %c0 = arith.constant 0 : index
  // expected-warning @below {{[narrow]}}
  %r = "tpu.iota"() {dimensions = array<i32: 0>} : () -> vector<8x128xi4>
  vector.store %r, %out[%c0, %c0] : memref<8x128xi4>, vector<8x128xi4>
  return
}

// -----

func.func @rank(%out: memref<128xi32>) {
  %c0 = arith.constant 0 : index
  // expected-warning @below {{[rank]}}
  %r = "tpu.iota"() {dimensions = array<i32: 0>} : () -> vector<128xi32>
  vector.store %r, %out[%c0] : memref<128xi32>, vector<128xi32>
  return
}

// -----

func.func @layout(%x_ref: memref<32x1xf32>, %out: memref<24x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<32x1xf32>, vector<32x1xf32>
  %wide = vector.broadcast %x : vector<32x1xf32> to vector<32x256xf32>
  %e = math.exp %wide : vector<32x256xf32>
  // expected-warning @below {{[layout]}}
  %r = "vector.extract_strided_slice"(%e) {offsets = [0, 128], sizes = [24, 128], strides = [1, 1]}
      : (vector<32x256xf32>) -> vector<24x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<24x128xf32>, vector<24x128xf32>
  return
}

// -----

func.func @reshape(%x_ref: memref<10x36xf32>, %out: memref<36x10xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<10x36xf32>, vector<10x36xf32>
  // expected-warning @below {{[reshape]}}
  %r = vector.shape_cast %x : vector<10x36xf32> to vector<36x10xf32>
  vector.store %r, %out[%c0, %c0] : memref<36x10xf32>, vector<36x10xf32>
  return
}

// -----

func.func @broadcast(%x_ref: memref<1x1xbf16>, %out: memref<16x128xbf16>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<1x1xbf16>, vector<1x1xbf16>
  // expected-warning @below {{[broadcast]}}
  %r = vector.broadcast %x : vector<1x1xbf16> to vector<16x128xbf16>
  vector.store %r, %out[%c0, %c0] : memref<16x128xbf16>, vector<16x128xbf16>
  return
}

// -----

func.func @concatenation(%x_ref: memref<3x128xi8>, %y_ref: memref<5x128xi8>, %out: memref<8x128xi8>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<3x128xi8>, vector<3x128xi8>
  %y = vector.load %y_ref[%c0, %c0] : memref<5x128xi8>, vector<5x128xi8>
  // expected-warning @below {{[concatenation]}}
  %r = "tpu.concatenate"(%x, %y) {dimension = 0 : i32} : (vector<3x128xi8>, vector<5x128xi8>) -> vector<8x128xi8>
  vector.store %r, %out[%c0, %c0] : memref<8x128xi8>, vector<8x128xi8>
  return
}

// -----

func.func @roll(%x_ref: memref<8x128xf32>, %out: memref<8x128xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  %three = arith.constant 3 : i32
  // expected-warning @below {{[roll]}}
  %r = "tpu.dynamic_rotate"(%x, %three) {dimension = 1 : si32, stride = 1 : si32, stride_dimension = 0 : si32} : (vector<8x128xf32>, i32) -> vector<8x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x128xf32>, vector<8x128xf32>
  return
}

// -----

func.func @gather(%x_ref: memref<8x256xf32>, %y_ref: memref<8x256xi32>, %out: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<8x256xi32>, vector<8x256xi32>
  // expected-warning @below {{[gather]}}
  %r = "tpu.dynamic_gather"(%x, %y) {dimensions = array<i32: 1>} : (vector<8x256xf32>, vector<8x256xi32>) -> vector<8x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  return
}

// -----

func.func @constant(%out: memref<2x2xi32>) {
  %c0 = arith.constant 0 : index
  // expected-warning @below {{[constant]}}
  %r = arith.constant dense<[[1, 2], [3, 4]]> : vector<2x2xi32>
  vector.store %r, %out[%c0, %c0] : memref<2x2xi32>, vector<2x2xi32>
  return
}

// -----

func.func @reduction(%x_ref: memref<8x128xi32>, %out: memref<8xi32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0] : memref<8x128xi32>, vector<8x128xi32>
  %ones = arith.constant dense<1> : vector<8xi32>
  // expected-warning @below {{[reduction]}}
  %r = vector.multi_reduction <mul>, %x, %ones [1] : vector<8x128xi32> to vector<8xi32>
  vector.store %r, %out[%c0] : memref<8xi32>, vector<8xi32>
  return
}

// -----

func.func @product(%x_ref: memref<2x8x128xf32>, %y_ref: memref<2x128xf32>, %out: memref<2x8xf32>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0, %c0, %c0] : memref<2x8x128xf32>, vector<2x8x128xf32>
  %y = vector.load %y_ref[%c0, %c0] : memref<2x128xf32>, vector<2x128xf32>
  %zeros = arith.constant dense<0.0> : vector<2x8xf32>
  // expected-warning @below {{[product]}}
  %r = "tpu.matmul"(%x, %y, %zeros) {dimension_numbers = #tpu.dot_dimension_numbers<[2], [1], [1], [], [0, 0, 0, 1], [0], [0]>, transpose_lhs_hint = false}
      : (vector<2x8x128xf32>, vector<2x128xf32>, vector<2x8xf32>) -> vector<2x8xf32>
  vector.store %r, %out[%c0, %c0] : memref<2x8xf32>, vector<2x8xf32>
  return
}

// -----

func.func @offset(%out: memref<8x256xf32>, %at: memref<1xi32, #tpu.memory_space<smem>>, %ref: memref<32x256xf32>) {
  %c0 = arith.constant 0 : index
  %given = memref.load %at[%c0] : memref<1xi32, #tpu.memory_space<smem>>
  %seven = arith.constant 7 : i32
  %i = arith.andi %given, %seven : i32
  %row = arith.index_cast %i : i32 to index
  // expected-warning @below {{[offset]}}
  %r = vector.load %ref[%row, %c0] : memref<32x256xf32>, vector<8x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  return
}

// -----

func.func @stride(%out: memref<8x256xf32>, %ref: memref<16x256xf32>) {
  %c0 = arith.constant 0 : index
  // expected-warning @below {{[stride]}}
  %r = "tpu.strided_load"(%ref, %c0, %c0) {strides = array<i32: 2, 1>} : (memref<16x256xf32>, index, index) -> vector<8x256xf32>
  vector.store %r, %out[%c0, %c0] : memref<8x256xf32>, vector<8x256xf32>
  return
}

// -----

func.func @flat_store(%x_ref: memref<100xbf16>, %ref: memref<512xbf16>) {
  %c0 = arith.constant 0 : index
  %x = vector.load %x_ref[%c0] : memref<100xbf16>, vector<100xbf16>
  %c3 = arith.constant 3 : index
  // expected-warning @below {{[flat-store]}}
  vector.store %x, %ref[%c3] : memref<512xbf16>, vector<100xbf16>
  return
}

// -----

func.func @view(%out: memref<16x128xf32>, %ref: memref<8x256xf32>) {
  %c0 = arith.constant 0 : index
  %view = tpu.memref_reshape %ref : memref<8x256xf32> -> memref<16x128xf32>
  // expected-warning @below {{[view]}}
  %r = vector.load %view[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  vector.store %r, %out[%c0, %c0] : memref<16x128xf32>, vector<16x128xf32>
  return
}

// -----

// expected-warning @below {{[unchecked]}}
func.func @unchecked(%ref: memref<8x128xf32>) attributes {smalti.lowered} {
  return
}
