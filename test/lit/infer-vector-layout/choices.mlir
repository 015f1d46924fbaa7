// RUN: smalti-opt %s --infer-memref-layout --infer-vector-layout | FileCheck %s --check-prefixes=CHECK,BEST
// RUN: smalti-opt %s --infer-memref-layout --infer-vector-layout=greedy=true | FileCheck %s --check-prefixes=CHECK,GREEDY

// One row fills a vreg, in tiles of one row.
// CHECK-LABEL: func.func @one_row
// CHECK:       math.exp {{.*}}smalti.out_layout = ["32,{0,0},(1,128)"]
func.func @one_row(%ref: memref<1x1024xf32>) {
  %zero = arith.constant 0 : index
  %row = vector.load %ref[%zero, %zero] : memref<1x1024xf32>, vector<1x1024xf32>
  %power = math.exp %row : vector<1x1024xf32>
  vector.store %power, %ref[%zero, %zero] : memref<1x1024xf32>, vector<1x1024xf32>
  return
}

// A sum stays in every lane, so broadcasting it is free.
// CHECK-LABEL: func.func @replicated
// CHECK:       vector.multi_reduction {{.*}}smalti.out_layout = ["32,{0,*},(8,128),-1"]
// CHECK:       math.sqrt {{.*}}smalti.out_layout = ["32,{0,*},(8,128)"]
func.func @replicated(%ref: memref<16x256xf32>) {
  %zero = arith.constant 0 : index
  %start = arith.constant dense<0.0> : vector<16xf32>
  %x = vector.load %ref[%zero, %zero] : memref<16x256xf32>, vector<16x256xf32>
  %sum = vector.multi_reduction <add>, %x, %start [1] : vector<16x256xf32> to vector<16xf32>
  %column = vector.shape_cast %sum : vector<16xf32> to vector<16x1xf32>
  %wide = vector.broadcast %column : vector<16x1xf32> to vector<16x256xf32>
  %root = math.sqrt %wide : vector<16x256xf32>
  vector.store %root, %ref[%zero, %zero] : memref<16x256xf32>, vector<16x256xf32>
  return
}

// Only the whole kernel shows that the iota is best made where the store wants it.
// CHECK-LABEL: func.func @made_in_place
// BEST:        tpu.iota {{.*}}smalti.out_layout = ["32,{0,5},(8,128)"]
// GREEDY:      tpu.iota {{.*}}smalti.out_layout = ["32,{0,0},(8,128)"]
func.func @made_in_place(%ref: memref<64x128xi32>) {
  %zero = arith.constant 0 : index
  %five = arith.constant 5 : index
  %iota = "tpu.iota"() {dimensions = array<i32: 0, 1>} : () -> vector<64x100xi32>
  vector.store %iota, %ref[%zero, %five] : memref<64x128xi32>, vector<64x100xi32>
  return
}

// A carry keeps one layout, which suits what the loop hands back.
// CHECK-LABEL: func.func @carried
// BEST:        scf.yield {{.*}}smalti.in_layout = ["32,{0,*},(8,128),-1"]
// BEST:        smalti.in_layout = ["none", "none", "none", "32,{0,*},(8,128),-1"], smalti.out_layout = ["32,{0,*},(8,128),-1"]
func.func @carried(%ref: memref<128x128xf32>, %out: memref<128xf32>, %steps: index) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %start = arith.constant dense<0.0> : vector<128xf32>
  %total = scf.for %i = %zero to %steps step %one iter_args(%sum = %start) -> vector<128xf32> {
    %x = vector.load %ref[%zero, %zero] : memref<128x128xf32>, vector<128x128xf32>
    %next = vector.multi_reduction <add>, %x, %sum [1] : vector<128x128xf32> to vector<128xf32>
    scf.yield %next : vector<128xf32>
  }
  vector.store %total, %out[%zero] : memref<128xf32>, vector<128xf32>
  return
}
