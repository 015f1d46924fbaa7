module attributes {stable_mosaic.version = 15 : i64} {
  "stable_mosaic.func.func"() ({
  ^bb0(%arg0: memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>, %arg1: memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>):
    %0 = "stable_mosaic.arith.constant"() {value = 1 : index} : () -> index
    %1 = "stable_mosaic.arith.constant"() {value = 0 : index} : () -> index
    %2 = "stable_mosaic.arith.constant"() {value = dense<0.000000e+00> : vector<8x128xf32>} : () -> vector<8x128xf32>
    %3 = "stable_mosaic.arith.constant"() {value = 7 : index} : () -> index
    %4 = "stable_mosaic.arith.constant"() {value = 128 : index} : () -> index
    %5 = "stable_mosaic.arith.constant"() {value = 0 : index} : () -> index
    %6 = "stable_mosaic.arith.constant"() {value = 1 : index} : () -> index
    %7 = "stable_mosaic.tpu.reinterpret_cast"(%arg0) {operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>) -> memref<8x128xf32, #tpu.tiled<(1,128),[1,1]>, #tpu.memory_space<vmem>>
    %8 = "stable_mosaic.tpu.load"(%7, %1, %1) {sublane_mask = array<i1: true, true, true, true, true, true, true, false>, sublane_stride = 1 : i32} : (memref<8x128xf32, #tpu.tiled<(1,128),[1,1]>, #tpu.memory_space<vmem>>, index, index) -> vector<8x128xf32>
    %9 = "stable_mosaic.tpu.load"(%7, %0, %1) {sublane_mask = array<i1: true, true, true, true, true, true, true, false>, sublane_stride = 1 : i32} : (memref<8x128xf32, #tpu.tiled<(1,128),[1,1]>, #tpu.memory_space<vmem>>, index, index) -> vector<8x128xf32>
    %10 = "stable_mosaic.math.exp"(%9) {fastmath = #arith.fastmath<none>} : (vector<8x128xf32>) -> vector<8x128xf32>
    %11 = "stable_mosaic.tpu.create_mask"(%1, %1, %3, %4) : (index, index, index, index) -> vector<8x128xi1>
    %12 = "stable_mosaic.arith.select"(%11, %10, %2) : (vector<8x128xi1>, vector<8x128xf32>, vector<8x128xf32>) -> vector<8x128xf32>
    %13 = "stable_mosaic.tpu.all_reduce"(%12) {dim = 0 : i64, kind = #tpu.reduction_kind<sum>} : (vector<8x128xf32>) -> vector<8x128xf32>
    %14 = "stable_mosaic.arith.addf"(%8, %13) {fastmath = #arith.fastmath<none>} : (vector<8x128xf32>, vector<8x128xf32>) -> vector<8x128xf32>
    %15 = "stable_mosaic.tpu.reinterpret_cast"(%arg1) {operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>) -> memref<8x128xf32, #tpu.tiled<(1,128),[1,1]>, #tpu.memory_space<vmem>>
    "stable_mosaic.tpu.store"(%14, %15, %1, %1) {add = false, operandSegmentSizes = array<i32: 1, 1, 2, 0>, sublane_mask = array<i1: true, true, true, true, true, true, true, false>, sublane_stride = 1 : i32} : (vector<8x128xf32>, memref<8x128xf32, #tpu.tiled<(1,128),[1,1]>, #tpu.memory_space<vmem>>, index, index) -> ()
    "stable_mosaic.func.return"() : () -> ()
  }) {function_type = (memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>, memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>) -> (), smalti.lowered, sym_name = "shifted"} : () -> ()
}
