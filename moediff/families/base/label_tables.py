"""A network's label tables, and their rows for another set of classes."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel


def label_tables(network: Family) -> list[str]:
    """The names of the tensors that have a row for each class, and after those any for the null label."""
    if not network.num_classes:
        raise UserError(f"This {network.class_name} takes no labels, so it has no classes to replace.")
    shapes, model = network.shapes, network.build()
    grown = network.with_arguments(num_classes=network.num_classes + 1).shapes
    tables = [name for name in shapes | grown if shapes.get(name) != grown.get(name)]
    embeddings = {f"{name}.weight" for name, each in model.named_modules() if isinstance(each, nn.Embedding)}
    if not tables or not all(name in embeddings and grown[name][0] == shapes[name][0] + 1 for name in tables):
        raise UserError(
            f"{network.class_name} does not keep its classes in the rows of an nn.Embedding, so an adapter "
            "cannot bring others.\nTrain all weights instead: recipe=denoise with init_from."
        )
    return tables


def stored_labels(stored: StoredModel, names: Sequence[str] | None, count: int) -> list[int | None]:
    """For each of `count` classes, the stored model's label of the same name, if it has one.

    A name may also be one of a class's synonyms, as in "tench, Tinca tinca". A model without names has its
    numbers as names, and classes without `names` keep their numbers.
    """
    classes = stored.network.num_classes
    if names is None:
        return [label if label < classes else None for label in range(count)]
    by_name, by_synonym = defaultdict(list), defaultdict(list)
    for label, name in enumerate(stored.class_names or map(str, range(classes))):
        by_name[name].append(label)
        for synonym in {part.strip() for part in name.split(",")}:
            by_synonym[synonym].append(label)
    found = (by_name[name] or by_synonym[name] for name in names)
    return [labels[0] if len(labels) == 1 else None for labels in found]


def relabelled(stored: StoredModel, name: str, labels: Sequence[int | None]) -> Tensor:
    """The table `name` with the rows of `labels`, followed by the null label's.

    A new class starts as the null label, or in a model without one as the mean of all classes.
    """
    table, classes = stored.tensor(name), stored.network.num_classes
    new = table[classes] if len(table) > classes else table.double().mean(0).to(table.dtype)
    return torch.cat(
        [torch.stack([new if each is None else table[each] for each in labels]), table[classes:]]
    )
