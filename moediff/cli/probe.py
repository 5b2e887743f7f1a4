"""Train a linear classifier on the features of a frozen pixel UNet, and report its test accuracy."""

import argparse

from moediff.cli.arguments import STORED_MODEL, add_local_rank, at_least, positive
from moediff.config.limits import MAX_INTEGER
from moediff.files import user_path

LR_PER_IMAGE = 1e-3 / 128  # DDAE scales the learning rate linearly with the batch size.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=STORED_MODEL)
    parser.add_argument("--weights", choices=["ema", "live"], help="default: the run's sample.weights")
    parser.add_argument("--base", metavar="PATH", help="where a LoRA's base model is now, if it has moved")
    parser.add_argument(
        "--untrained", action="store_true", help="the baseline: the same network, newly initialised"
    )
    parser.add_argument("--out", type=user_path, metavar="FILE", help="a .json file for the results")
    add_local_rank(parser)

    taps = parser.add_argument_group("features; the best of several is chosen on a tenth of the training set")
    taps.add_argument(
        "--level",
        nargs="+",
        type=at_least(1),
        default=[],
        metavar="T",
        help="noise levels; default: 11 (DDPM), 4 (EDM)",
    )
    taps.add_argument(
        "--block", nargs="+", type=at_least(1), default=[], metavar="B", help="decoder blocks; default: 6, 7"
    )
    taps.add_argument("--grid", action="store_true", help="default to three levels and all blocks")

    data = parser.add_argument_group("data, by default the run's")
    data.add_argument(
        "--data-kind", choices=["cifar10", "cifar100", "tiny_imagenet", "idx", "folder", "webdataset"]
    )
    data.add_argument("--data-path", metavar="PATH")
    data.add_argument("--test-path", metavar="PATH", help="the test split of a folder or webdataset")
    data.add_argument(
        "--train-samples",
        type=at_least(1, MAX_INTEGER),
        metavar="N",
        help="train on only N samples; default: all",
    )

    training = parser.add_argument_group("training")
    training.add_argument("--epochs", type=at_least(1), default=15, help="default: 15")
    training.add_argument("--batch-size", type=at_least(1), default=512, help="over all ranks; default: 512")
    training.add_argument("--lr", type=positive, help="default: 0.001 × batch size / 128")
    training.add_argument("--seed", type=at_least(0, MAX_INTEGER), default=0, help="default: 0")


def run(arguments: argparse.Namespace) -> None:
    from moediff.distributed.cluster import join_ranks  # Slow to import.
    from moediff.tools.probe.command import Request, probe
    from moediff.tools.probe.heads import Training

    lr = arguments.lr or LR_PER_IMAGE * arguments.batch_size
    request = Request(
        run=arguments.run,
        training=Training(arguments.epochs, arguments.batch_size, lr, arguments.seed),
        weights=arguments.weights,
        base=arguments.base,
        is_untrained=arguments.untrained,
        is_grid=arguments.grid,
        levels=tuple(arguments.level),
        blocks=tuple(arguments.block),
        data_kind=arguments.data_kind,
        data_path=arguments.data_path,
        test_path=arguments.test_path,
        train_samples=arguments.train_samples,
        out=arguments.out,
    )
    with join_ranks() as cluster:
        probe(request, cluster)
