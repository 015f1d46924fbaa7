"""Finds the index that a chip gives for an argmax or argmin of f32, by making Mosaic's comparisons one by one."""

import functools

import numpy as np


def _better(first, second):
    stays = first[0] >= second[0]
    return np.where(stays, first[0], second[0]), np.where(stays, first[1], second[1])


def index_on_a_chip(name, x, axis, keepdims=False):
    """Returns the indices that a chip gives, also among ties and NaNs. `name` is "argmax" or "argmin"."""
    axis %= x.ndim
    extent = {x.ndim - 1: 128, x.ndim - 2: 8}.get(axis, 1)
    lines = np.moveaxis(x if name == "argmax" else -x, axis, 0)
    lines = np.concatenate([lines, np.full((-len(lines) % extent, *lines.shape[1:]), -np.inf)])
    vregs = (array.reshape(-1, extent, *lines.shape[1:]) for array in (lines, np.indices(lines.shape)[0]))
    best, index = functools.reduce(_better, zip(*vregs, strict=True))
    for distance in (4, 2, 1) if extent == 8 else ():
        best, index = _better((best, index), (np.roll(best, distance, 0), np.roll(index, distance, 0)))
    if extent == 128:
        lane = np.where(np.isnan(best).any(0), best.argmax(0), 127 - best[::-1].argmax(0))
        index = np.take_along_axis(index, lane[None], 0)
    return (np.expand_dims(index[0], axis) if keepdims else index[0]).astype(np.int32)
