from smalti.cost import COST_RULES, Cost


@COST_RULES.register("solve")
def solve(op):
    return Cost(flops=op.operands[0].size ** 3, bytes_accessed=op.operands[0].bytes + op.results[0].bytes)
