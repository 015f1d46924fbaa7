"""A plan's results, in plain NumPy."""

import numpy as np

from workloads.calls.plans import LIMIT


class Undefined(Exception):
    """On a chip the results depend on timing, or on which core takes a step."""


def _where(plan, index):
    slab, row, column = index
    rows, columns = plan.block
    return slab, slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)


def _must_be_defined(plan):
    def lane(step):
        return plan.points[step][0] if plan.parallel else 0

    for output in plan.outputs:
        written = plan.indices(output)
        last_steps = {index: step for step, index in enumerate(written)}
        if any(lane(step) != lane(last_steps[index]) for step, index in enumerate(written)):
            raise Undefined
        read = [] if output.alias is None else plan.indices(plan.inputs[output.alias])
        for step, index in enumerate(read):
            if index in last_steps:
                is_fetched = step == 0 or read[step - 1] != index
                if lane(step) != lane(last_steps[index]) or (is_fetched and 0 < step - last_steps[index] < 3):
                    raise Undefined
    if plan.scatter:
        owners, tables = {}, plan.table_array()
        for step, point in enumerate(plan.points):
            if owners.setdefault(plan.scatter.start.at(point, step, tables), lane(step)) != lane(step):
                raise Undefined


def results_of(plan):
    _must_be_defined(plan)
    tables, (rows, columns) = plan.table_array(), plan.block
    arrays = [window.data.copy() for window in plan.inputs]
    results = [
        np.full(output.data.shape, -1) if output.alias is None else arrays[output.alias] for output in plan.outputs
    ]
    scattered = plan.scatter.data.copy() if plan.scatter else None
    read, written = [plan.indices(window) for window in plan.inputs], [plan.indices(window) for window in plan.outputs]
    blocks, sums = [None] * len(arrays), [None] * len(results)

    for step, point in enumerate(plan.points):

        def number(formula, otherwise=0, point=point, step=step):
            return int(formula.at(point, step, tables)) if formula else otherwise

        value = np.full(plan.block, step) + np.arange(columns) + 5 * np.arange(rows)[:, None]
        for k, array in enumerate(arrays):
            if step == 0 or read[k][step] != read[k][step - 1]:
                part = array[_where(plan, read[k][step])]
                blocks[k] = np.pad(part, [(0, rows - part.shape[0]), (0, columns - part.shape[1])])
            value += (k + 1) * blocks[k]
        if copy := plan.gather:
            start, count = number(copy.start) * rows, number(copy.rows, rows)
            value[:count] += copy.data[start : start + count]
        if plan.has_scratch:
            if step % plan.run_length == 0:
                total, visits = np.zeros(plan.block, int), 0
            total, visits = (total + value) % LIMIT, visits + 1
            value = value + total + visits
        for trip in range(number(plan.trips)):
            value = value * 3 + trip
        value %= LIMIT
        for k, output in enumerate(plan.outputs):
            if step == 0 or written[k][step] != written[k][step - 1]:
                sums[k] = np.full(plan.block, k)
            if number(output.when) == 0:
                sums[k] = (sums[k] * 3 + value) % LIMIT
            if written[k][step + 1 : step + 2] != [written[k][step]]:
                part = results[k][_where(plan, written[k][step])]
                part[...] = sums[k][: part.shape[0], : part.shape[1]]
        if copy := plan.scatter:
            start, count = number(copy.start) * rows, number(copy.rows, rows)
            scattered[start : start + count] = value[:count]
    return results + ([scattered] if plan.scatter else [])
