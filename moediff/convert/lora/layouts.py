"""An adapter's factors in the layout of a network's files, where that differs from its own."""

from collections.abc import Mapping, Sequence

import torch

from moediff.adapters.lora.stored import StoredLayer
from moediff.adapters.lora.targets import Target
from moediff.errors import UserError
from moediff.families.base.layout import Layout, Piece


def file_targets(layout: Layout, targets: Sequence[Target]) -> list[Target]:
    """The layers and stacks of diffusers' own class that hold the weights of `targets`."""
    pieces, found = _by_own_weight(layout), {}
    for target in targets:
        for name in (piece.file.name for piece in pieces.get(target.weight, ())):
            found[name] = _target(name, layout.file_shapes[name])
        if target.weight not in pieces:
            found[target.weight] = target
    return list(found.values())


def to_file(
    layout: Layout, targets: Sequence[Target], layers: Mapping[str, StoredLayer]
) -> dict[str, StoredLayer]:
    """Layers of the file that are one matrix in the model get the same A, and each its rows of B."""
    pieces, converted = _by_own_weight(layout), dict[str, StoredLayer]()
    for target in targets:
        layer = layers[target.name]
        if target.weight not in pieces:
            converted[target.name] = layer
        for own, file, rows, is_transposed in pieces.get(target.weight, ()):
            home = _target(file.name, layout.file_shapes[file.name])
            if home.name not in converted:
                converted[home.name] = _zeros(home, layer.rank, layer)
            new, taken = converted[home.name], slice(own.first_row, own.first_row + rows)
            a, b = layer.a[own.matrix], layer.b[own.matrix, taken]
            if is_transposed:
                new.a[file.matrix], new.b[file.matrix] = b.T, a.T
                continue
            placed = file.matrix, slice(file.first_row, file.first_row + rows)
            new.a[file.matrix], new.b[placed] = a, b
            if layer.magnitude is not None and new.magnitude is not None:
                new.magnitude[placed] = layer.magnitude[own.matrix, taken]
    return converted


def from_file(
    layout: Layout, targets: Sequence[Target], layers: Mapping[str, StoredLayer]
) -> dict[str, StoredLayer]:
    """The reverse of `to_file`. Where joined layers have different As, their ranks add up."""
    pieces, converted = _by_own_weight(layout), {}
    for target in targets:
        if target.weight not in pieces:
            if target.name in layers:
                converted[target.name] = layers[target.name]
            continue
        homes = {piece: piece.file.name.removesuffix(".weight") for piece in pieces[target.weight]}
        if adapted := {piece: layers[name] for piece, name in homes.items() if name in layers}:
            if len({name in layers and layers[name].magnitude is not None for name in homes.values()}) > 1:
                raise UserError(
                    f"The adapter has DoRA on only some of the layers that moediff joins into {target.name}. "
                    "Merge it into its base with the tool that trained it, and start from that model."
                )
            converted[target.name] = _joined(target, adapted)
    return converted


def _joined(target: Target, adapted: Mapping[Piece, StoredLayer]) -> StoredLayer:
    first = next(iter(adapted.values()))
    factors: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in range(target.count)]
    magnitude = None if first.magnitude is None else torch.zeros(target.count, target.rows)
    for (own, file, rows, is_transposed), layer in adapted.items():
        taken, placed = (slice(place.first_row, place.first_row + rows) for place in (file, own))
        a, b = layer.a[file.matrix].float(), layer.b[file.matrix].float()
        a, b = (b.T, a.T) if is_transposed else (a, b[taken])
        if not (shared := [pair for pair in factors[own.matrix] if torch.equal(pair[0], a)]):
            shared = [(a, torch.zeros(target.rows, layer.rank))]
            factors[own.matrix] += shared
        shared[0][1][placed] = b * (layer.scale / (first.scale or 1))
        if magnitude is not None and layer.magnitude is not None:
            magnitude[own.matrix, placed] = layer.magnitude[file.matrix, taken].float()
    joined = _zeros(target, max(sum(len(a) for a, _ in pairs) for pairs in factors), first)
    for matrix, pairs in enumerate(factors):
        if pairs:
            a, b = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], dim=1)
            joined.a[matrix, : len(a)], joined.b[matrix, :, : len(a)] = a, b
    return joined._replace(magnitude=magnitude, scale=first.scale or 1)


def _zeros(target: Target, rank: int, like: StoredLayer) -> StoredLayer:
    _, _, count, rows, columns = target
    magnitude = None if like.magnitude is None else torch.zeros(count, rows)
    return StoredLayer(
        torch.zeros(count, rank, columns), torch.zeros(count, rows, rank), magnitude, like.scale
    )


def _target(weight: str, shape: tuple[int, ...]) -> Target:
    if len(shape) == 3:
        return Target(weight, True, *shape)
    return Target(weight.removesuffix(".weight"), False, 1, *shape)


def _by_own_weight(layout: Layout) -> dict[str, list[Piece]]:
    pieces: dict[str, list[Piece]] = {}
    for piece in layout.pieces:
        pieces.setdefault(piece.own.name, []).append(piece)
    return pieces
