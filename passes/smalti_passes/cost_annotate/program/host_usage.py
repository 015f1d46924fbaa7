"""Predicts how much of the host's memory a device's offloaded arrays take."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from smalti_passes.cost_annotate.program.compiled import HBM, HOST, space_of
from smalti_passes.cost_annotate.program.graph import WHILE, HloBlock, HloNode, HloValue, shard_count


def peak_host_bytes(main: HloBlock, held: Collection[HloValue]) -> int:
    """Returns the most bytes that are on the host at one time. `held` has the arguments that the caller keeps.

    An array shares its buffer with its slices and updates. The buffer lives from the first op that uses it to the last.
    """
    if not any(map(_is_on_host, (*main.arguments, *(value for node in main.walk() for value in node.results)))):
        return 0
    owners: dict[HloValue, HloValue] = {}
    lives: dict[HloValue, list[int]] = {}
    for at, values in _uses(main, held):
        if hosted := list(filter(_is_on_host, values)):
            owner = owners.get(hosted[0], hosted[0])
            lives.setdefault(owner, [at, at])[1] = at
            for value in hosted:
                if owners.get(value, owner) is not owner:  # It is an update, which is copied straight into place.
                    lives.pop(owners[value], None)
                owners[value] = owner
    changes = [0] * (len(main.nodes) + 2)
    for owner, (first, last) in lives.items():
        size = -(-owner.type.bytes // shard_count(owner.axes))
        changes[first] += size
        changes[last + 1] -= size
    return max(itertools.accumulate(changes))


def _is_on_host(value: HloValue) -> bool:
    return not value.bytes and value.type.bytes > 0 and space_of(value) in (HBM, HOST)


def _uses(main: HloBlock, held: Collection[HloValue]) -> Iterator[tuple[int, Sequence[HloValue]]]:
    """Yields the values that would share a buffer on the host, with the index in `main` of the op that uses them."""
    yield from ((0, [value]) for value in main.arguments)
    for at, outermost in enumerate(main.nodes):
        for node in HloBlock((), [outermost]).walk():
            yield from ((at, values) for values in _sharing(node))
    yield from ((len(main.nodes), [value]) for value in (*main.results, *held))


def _sharing(node: HloNode) -> Iterable[Sequence[HloValue]]:
    if node.name == WHILE:
        return zip(node.operands, node.regions[1].arguments, node.results, strict=True)
    if len(node.operands) == len(node.results):
        return zip(node.operands, node.results, strict=True)
    return [(*node.operands, *node.results)]
