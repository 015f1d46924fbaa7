module {
  func.func @shifted(%arg0: memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>, %arg1: memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>>) {
    %cst = arith.constant {smalti.out_layout = ["32,{*,0},(8,128),-2"]} dense<0.000000e+00> : vector<128xf32>
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = tpu.erase_memref_layout %arg0 : memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>> -> memref<8x128xf32, #tpu.memory_space<vmem>>
    %1 = vector.load %0[%c0, %c0] {smalti.in_layout = ["none", "none", "none"], smalti.out_layout = ["32,{0,0},(8,128)"]} : memref<8x128xf32, #tpu.memory_space<vmem>>, vector<7x128xf32>
    %2 = tpu.erase_memref_layout %arg0 : memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>> -> memref<8x128xf32, #tpu.memory_space<vmem>>
    %3 = vector.load %2[%c1, %c0] {smalti.in_layout = ["none", "none", "none"], smalti.out_layout = ["32,{0,0},(8,128)"]} : memref<8x128xf32, #tpu.memory_space<vmem>>, vector<7x128xf32>
    %4 = math.exp %3 {smalti.in_layout = ["32,{0,0},(8,128)"], smalti.out_layout = ["32,{0,0},(8,128)"]} : vector<7x128xf32>
    %5 = vector.multi_reduction <add>, %4, %cst {smalti.in_layout = ["32,{0,0},(8,128)", "32,{*,0},(8,128),-2"], smalti.out_layout = ["32,{*,0},(8,128),-2"]} [0] : vector<7x128xf32> to vector<128xf32>
    %6 = vector.broadcast %5 {smalti.in_layout = ["32,{*,0},(8,128),-2"], smalti.out_layout = ["32,{0,0},(8,128)"]} : vector<128xf32> to vector<7x128xf32>
    %7 = arith.addf %1, %6 {smalti.in_layout = ["32,{0,0},(8,128)", "32,{0,0},(8,128)"], smalti.out_layout = ["32,{0,0},(8,128)"]} : vector<7x128xf32>
    %8 = tpu.erase_memref_layout %arg1 : memref<8x128xf32, #tpu.tiled<(8,128),[1,1]>, #tpu.memory_space<vmem>> -> memref<8x128xf32, #tpu.memory_space<vmem>>
    vector.store %7, %8[%c0, %c0] {smalti.in_layout = ["32,{0,0},(8,128)", "none", "none", "none"]} : memref<8x128xf32, #tpu.memory_space<vmem>>, vector<7x128xf32>
    return
  }
}
