"""Weights that a family lays out otherwise than its files do: stacked, joined, reordered or transposed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moediff.checkpoint.reader import RangeReader

Shapes = Mapping[str, tuple[int, ...]]


class Place(NamedTuple):
    """Consecutive rows of a matrix, or of one matrix of a stack."""

    name: str
    matrix: int = 0
    first_row: int = 0

    def start(self, shapes: Shapes) -> int:
        rows, columns = shapes[self.name][-2:]
        return (self.matrix * rows + self.first_row) * columns


class Piece(NamedTuple):
    """`rows` rows of a weight in the model, and where the file has them."""

    own: Place
    file: Place
    rows: int
    is_transposed: bool = False  # Only a whole matrix can be.


class _Span(NamedTuple):
    start: int
    source: str
    source_start: int
    shape: tuple[int, int]  # In the source.
    is_transposed: bool


class Layout:
    """Tensors that no piece names are the same in the model and in its files."""

    def __init__(self, pieces: Sequence[Piece], own_shapes: Shapes, file_shapes: Shapes) -> None:
        self.pieces, self.own_shapes, self.file_shapes = pieces, own_shapes, file_shapes

    def from_file(self, read: RangeReader) -> RangeReader:
        spans = []
        for own, file, rows, is_transposed in self.pieces:
            columns = self.own_shapes[own.name][-1]
            shape = (columns, rows) if is_transposed else (rows, columns)
            span = _Span(
                own.start(self.own_shapes), file.name, file.start(self.file_shapes), shape, is_transposed
            )
            spans.append((own.name, span))
        return _assembling(spans, read)

    def to_file(self, read: RangeReader) -> RangeReader:
        spans = []
        for own, file, rows, is_transposed in self.pieces:
            shape = rows, self.own_shapes[own.name][-1]
            span = _Span(
                file.start(self.file_shapes), own.name, own.start(self.own_shapes), shape, is_transposed
            )
            spans.append((file.name, span))
        return _assembling(spans, read)


def _assembling(spans: Iterable[tuple[str, _Span]], read: RangeReader) -> RangeReader:
    by_name: dict[str, list[_Span]] = {}
    for name, span in sorted(spans):
        by_name.setdefault(name, []).append(span)

    def assemble(name: str, start: int, stop: int) -> Tensor:
        if name not in by_name:
            return read(name, start, stop)
        # Filling one tensor takes half the memory of concatenating the parts.
        values = torch.empty(stop - start, dtype=torch.float32, device="cpu")
        for span in by_name[name]:
            first, last = max(start, span.start), min(stop, span.start + math.prod(span.shape))
            if first < last:
                values[first - start : last - start] = _part(
                    span, first - span.start, last - span.start, read
                )
        return values

    return assemble


def _part(span: _Span, start: int, stop: int, read: RangeReader) -> Tensor:
    if not span.is_transposed:
        return read(span.source, span.source_start + start, span.source_start + stop)
    whole = read(span.source, span.source_start, span.source_start + math.prod(span.shape))
    return whole.view(span.shape).T.flatten()[start:stop]
