// RUN: smalti-opt %s --mosaic-pipeline=target=v5e | FileCheck %s --check-prefix=V5E
// RUN: smalti-opt %s --load-pass-plugin %S/../new_chip.py --mosaic-pipeline=target=wide | FileCheck %s
// RUN: smalti targets --load-pass-plugin %S/../new_chip.py | FileCheck %s --check-prefix=LISTED
// RUN: smalti report %s --load-pass-plugin %S/../new_chip.py --target wide --json | FileCheck %s --check-prefix=REPORT

// V5E-COUNT-2:   arith.addf {{.*}} : vector<8x128xf32>
// CHECK:         arith.addf {{.*}} : vector<8x128x2xbf16>
// LISTED:        wide
// REPORT:        "wide"
func.func @double(%in: memref<16x128xbf16>, %out: memref<16x128xbf16>) {
  %0 = arith.constant 0 : index
  %x = vector.load %in[%0, %0] : memref<16x128xbf16>, vector<16x128xbf16>
  %y = arith.addf %x, %x : vector<16x128xbf16>
  vector.store %y, %out[%0, %0] : memref<16x128xbf16>, vector<16x128xbf16>
  return
}
