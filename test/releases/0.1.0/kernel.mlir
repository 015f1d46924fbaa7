!ref = memref<8x128xf32, #tpu.memory_space<vmem>>
func.func @shifted(%in: !ref, %out: !ref) {
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %low = vector.load %in[%0, %0] : !ref, vector<7x128xf32>
  %high = vector.load %in[%1, %0] : !ref, vector<7x128xf32>
  %exp = math.exp %high : vector<7x128xf32>
  %zeros = arith.constant dense<0.0> : vector<128xf32>
  %total = vector.multi_reduction <add>, %exp, %zeros [0] : vector<7x128xf32> to vector<128xf32>
  %wide = vector.broadcast %total : vector<128xf32> to vector<7x128xf32>
  %sum = arith.addf %low, %wide : vector<7x128xf32>
  vector.store %sum, %out[%0, %0] : !ref, vector<7x128xf32>
  return
}
