// RUN: smalti-opt %s --cost-annotate 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: smalti-opt %s --cost-annotate=trips=train.py:12=7 2>&1 | FileCheck %s --check-prefix=SEVEN
// RUN: smalti-opt %s --cost-annotate=trips=7 2>&1 | FileCheck %s --check-prefix=SEVEN
// RUN: smalti-opt %s --cost-annotate=entry=with_a_value 2>&1 | FileCheck %s --check-prefix=SEVEN
// RUN: smalti-opt %s --cost-annotate --cost-annotate=trips=7 | FileCheck %s --check-prefix=SEVEN
// RUN: not smalti-opt %s --cost-annotate=trips=many 2>&1 | FileCheck %s --check-prefix=BAD-COUNT
// RUN: not smalti-opt %s --cost-annotate=entry=missing 2>&1 | FileCheck %s --check-prefix=BAD-ENTRY
// RUN: not smalti-opt %s --cost-annotate=target=v9 2>&1 | FileCheck %s --check-prefix=BAD-TARGET

// UNKNOWN: train.py:12:4: warning: the loop has an unknown trip count, and counts once
// UNKNOWN: unknowns = [{file = "train.py", key = "train.py:12", kind = "trip count"
// UNKNOWN: stablehlo.sine {{.*}}transcendentals = 8 : i64

// SEVEN-NOT: unknown
// SEVEN: stablehlo.sine {{.*}}transcendentals = 56 : i64

// BAD-COUNT: error: {{.*}}a trip count is written FILE:LINE=COUNT
// BAD-ENTRY: error: the module has no function @missing; its functions are main, with_a_value
// BAD-TARGET: error: {{.*}}unknown target 'v9'; the targets are v4, {{.*}}h100

func.func @main(%limit: tensor<i32>, %x: tensor<8xf32>) -> tensor<8xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %out:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<i32>, tensor<8xf32>
  cond {
    %more = stablehlo.compare LT, %i, %limit : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %i, %one : tensor<i32>
    %z = stablehlo.sine %y : tensor<8xf32>
    stablehlo.return %next, %z : tensor<i32>, tensor<8xf32>
  } loc("train.py":12:4)
  return %out#1 : tensor<8xf32>
}

func.func @with_a_value(%limit: tensor<i32> {smalti.value = dense<7> : tensor<i32>}, %x: tensor<8xf32>) -> tensor<8xf32> {
  %y = call @main(%limit, %x) : (tensor<i32>, tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
