// RUN: smalti-opt %s --load-pass-plugin %S/../plugin.py --divide-once=explain --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @by_a_column
// CHECK-SAME:    (%[[X:.*]]: vector<8x256xf32>, %[[Y:.*]]: vector<8x1xf32>)
// CHECK:         %[[ONE:.*]] = arith.constant dense<1.000000e+00> : vector<8x1xf32>
// CHECK-NEXT:    %[[RECIPROCAL:.*]] = arith.divf %[[ONE]], %[[Y]]
// CHECK-NEXT:    %[[WIDE:.*]] = vector.broadcast %[[RECIPROCAL]]
// CHECK-NEXT:    %[[PRODUCT:.*]] = arith.mulf %[[X]], %[[WIDE]]
// CHECK-NEXT:    return %[[PRODUCT]]
func.func @by_a_column(%x: vector<8x256xf32>, %y: vector<8x1xf32>) -> vector<8x256xf32> {
  %wide = vector.broadcast %y : vector<8x1xf32> to vector<8x256xf32>
  // expected-remark @+1 {{divides vector<8x1xf32> instead of vector<8x256xf32>}}
  %quotient = arith.divf %x, %wide : vector<8x256xf32>
  return %quotient : vector<8x256xf32>
}

// CHECK-LABEL: func.func @by_a_whole_vector
// CHECK-NEXT:    arith.divf
// CHECK-NEXT:    return
func.func @by_a_whole_vector(%x: vector<8x256xf32>, %y: vector<8x256xf32>) -> vector<8x256xf32> {
  %quotient = arith.divf %x, %y : vector<8x256xf32>
  return %quotient : vector<8x256xf32>
}
