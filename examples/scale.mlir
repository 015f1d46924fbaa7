// Scales each row of an f32[64,256] array by that row's sum, in four blocks of 16 rows.
!block = memref<16x256xf32, #tpu.memory_space<vmem>>

func.func @scale(%step: i32, %x_ref: !block, %out_ref: !block) attributes {
    dimension_semantics = [#tpu.dimension_semantics<parallel>],
    iteration_bounds = array<i64: 4>,
    scalar_prefetch = 0 : i64,
    scratch_operands = 0 : i64,
    window_params = [{transform_indices = @rows, window_bounds = array<i64: 16, 256>},
                     {transform_indices = @rows, window_bounds = array<i64: 16, 256>}]} {
  %c0 = arith.constant 0 : index
  %zeros = arith.constant dense<0.0> : vector<16xf32>
  %x = vector.load %x_ref[%c0, %c0] : !block, vector<16x256xf32>
  %sums = vector.multi_reduction <add>, %x, %zeros [1] : vector<16x256xf32> to vector<16xf32>
  %column = vector.shape_cast %sums : vector<16xf32> to vector<16x1xf32>
  %wide = vector.broadcast %column : vector<16x1xf32> to vector<16x256xf32>
  %scaled = arith.mulf %x, %wide : vector<16x256xf32>
  vector.store %scaled, %out_ref[%c0, %c0] : !block, vector<16x256xf32>
  return
}

func.func @rows(%step: i32) -> (i32, i32) {
  %c0 = arith.constant 0 : i32
  return %step, %c0 : i32, i32
}
