// RUN: smalti-opt %s --cost-annotate --split-input-file --verify-diagnostics | FileCheck %s

// The matmul and the tanh are one pass over memory: the first reads, and the second writes.
// CHECK-LABEL: module @fused
// CHECK-SAME: smalti.estimate = {bytes_accessed = 1408 : i64, flops = 4096 : i64
// CHECK-SAME: matmul_flops = 4096 : i64
// CHECK-SAME: target = "v5e"
// CHECK-SAME: transcendentals = 64 : i64
// CHECK: stablehlo.dot_general {{.*}}smalti.cost = {bytes_accessed = 1280 : i64, flops = 4096 : i64
// CHECK: stablehlo.tanh {{.*}}smalti.cost = {bytes_accessed = 128 : i64
module @fused {
  func.func @main(%x: tensor<16x32xbf16>, %w: tensor<32x4xbf16>) -> tensor<16x4xbf16> {
    %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<16x32xbf16>, tensor<32x4xbf16>) -> tensor<16x4xbf16>
    %z = stablehlo.tanh %y : tensor<16x4xbf16>
    return %z : tensor<16x4xbf16>
  }
}

// -----

// An op's cost is for all of its runs: here 5 trips and one more call.
// CHECK-LABEL: module @loop_and_calls
// CHECK-SAME: flops = 48 : i64
// CHECK: func.func private @double
// CHECK-NEXT: stablehlo.add {{.*}}flops = 48 : i64
module @loop_and_calls {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %first = stablehlo.constant dense<2> : tensor<i32>
    %step = stablehlo.constant dense<3> : tensor<i32>
    %limit = stablehlo.constant dense<15> : tensor<i32>
    %out:2 = stablehlo.while(%i = %first, %y = %x) : tensor<i32>, tensor<8xf32>
    cond {
      %more = stablehlo.compare LT, %i, %limit : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    } do {
      %next = stablehlo.add %i, %step : tensor<i32>
      %z = func.call @double(%y) : (tensor<8xf32>) -> tensor<8xf32>
      stablehlo.return %next, %z : tensor<i32>, tensor<8xf32>
    }
    %last = func.call @double(%out#1) : (tensor<8xf32>) -> tensor<8xf32>
    return %last : tensor<8xf32>
  }
  func.func private @double(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = stablehlo.add %x, %x : tensor<8xf32>
    return %y : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @slower_branch
// CHECK: stablehlo.negate %{{[a-z0-9]+}} : tensor<8xf32>
// CHECK: stablehlo.exponential {{.*}}transcendentals = 8 : i64
module @slower_branch {
  func.func @main(%which: tensor<i1>, %x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
    %out = "stablehlo.if"(%which) ({
      %a = stablehlo.negate %x : tensor<8xf32>
      stablehlo.return %a : tensor<8xf32>
    }, {
      %a = stablehlo.exponential %x : tensor<8xf32>
      %b = stablehlo.add %a, %y : tensor<8xf32>
      stablehlo.return %b : tensor<8xf32>
    }) : (tensor<i1>) -> tensor<8xf32>
    return %out : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @replicas
// CHECK-SAME: devices = 4 : i64
// CHECK-SAME: ici_bytes = {devices = 96 : i64}
// CHECK-SAME: "the figures are for one of 4 devices"
module @replicas attributes {mhlo.num_replicas = 4 : i32} {
  func.func @main(%x: tensor<8xf32>) -> tensor<32xf32> {
    %y = "stablehlo.all_gather"(%x) <{all_gather_dim = 0 : i64, replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> : (tensor<8xf32>) -> tensor<32xf32>
    return %y : tensor<32xf32>
  }
}

// -----

// Each device has a quarter of the contraction, so the partitioner must add up the results.
// CHECK-LABEL: module @partitioned
// CHECK: stablehlo.dot_general {{.*}}ici_bytes = {x = 384 : i64}{{.*}}matmul_flops = 1024 : i64
// CHECK-NOT: sdy.all_reduce
module @partitioned attributes {mhlo.num_partitions = 4 : i32} {
  sdy.mesh @mesh = <["x"=4]>
  func.func @main(%x: tensor<16x32xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>},
                  %w: tensor<32x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) -> tensor<16x4xf32> {
    %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<16x32xf32>, tensor<32x4xf32>) -> tensor<16x4xf32>
    return %y : tensor<16x4xf32>
  }
}

// -----

// CHECK-LABEL: module @given
// CHECK-SAME: flops = 1000 : i64
module @given {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = stablehlo.custom_call @solve(%x) {smalti.given_cost = {flops = 1000, bytes_accessed = 64}} : (tensor<8xf32>) -> tensor<8xf32>
    return %y : tensor<8xf32>
  }
}

// -----

// CHECK-LABEL: module @unknown
// CHECK-SAME: unknowns = [{{.*}}key = "solve", kind = "custom call"
module @unknown {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    // expected-warning @+1 {{the custom call 'solve' has an unknown cost}}
    %y = stablehlo.custom_call @solve(%x) : (tensor<8xf32>) -> tensor<8xf32>
    return %y : tensor<8xf32>
  }
}
