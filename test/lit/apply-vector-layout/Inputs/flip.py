from smalti.mosaic.definitions import MovementOp


class Flip(MovementOp):
    name = "test.flip"

    def index_map(self, op, row, column):
        return op.result.shape[0] - 1 - row, column
