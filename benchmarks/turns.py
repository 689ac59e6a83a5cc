"""Contenders in processes of their own, which take turns so that a busy machine slows all alike."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any


@contextmanager
def contenders(serve: Callable[..., None], arguments: Mapping[str, tuple]) -> Iterator[dict[str, Connection]]:
    """Run `serve(pipe, *arguments[name])` for each name, and wait until each has sent its first message."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        for name, own in arguments.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, *own))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.enter_context(pipes[name])  # closing it ends this contender, also if another has failed
        for pipe in pipes.values():
            pipe.recv()
        yield pipes


def ask(pipe: Connection, request: Any) -> Any:
    pipe.send(request)
    return pipe.recv()


def in_turns(pipes: Mapping[str, Connection], measure: Callable[[Connection], Any], rounds: int) -> dict[str, list]:
    """Each contender's result in each round. Every other round goes in the opposite order."""
    results: dict[str, list] = {name: [] for name in pipes}
    for turn in range(rounds):
        for name in sorted(pipes, reverse=bool(turn % 2)):
            results[name].append(measure(pipes[name]))
    return results


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    """The ratio is taken within each round, where both met the same machine."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
