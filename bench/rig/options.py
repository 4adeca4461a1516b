"""The benchmarks share these command-line options."""

import argparse
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.process import installed, program

from .peers import PEERS, program_name

DEFAULT_BINARY = os.path.relpath(Path(__file__).parents[2] / "target/release/breakerd")
PEER_TITLES = {"nginx": "nginx", "haproxy": "HAProxy"}


class Options(argparse.Namespace):
    # This maps each build's path to its label.
    binaries: dict[str, str]
    quick: bool

    def titles(self) -> dict[str, str]:
        """Returns each target's title, with the builds first and then the peers."""
        for peer in self.peers:
            program(program_name(peer))
        return self.binaries | {peer: PEER_TITLES.get(peer, peer.title()) for peer in self.peers}

    def rounds_and_seconds(self) -> tuple[int, int]:
        rounds, seconds = self.quick_timing if self.quick else self.full_timing
        return self.rounds or rounds, self.seconds or seconds


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--binary",
        action="append",
        metavar="[LABEL=]FILE",
        help=f"a build of breakerd; give several to compare them (default {DEFAULT_BINARY})",
    )
    parser.add_argument("--quick", action="store_true", help="a shorter run")


def labelled(arguments: Sequence[str]) -> dict[str, str]:
    binaries = {}
    for argument in arguments:
        label, _, path = argument.partition("=") if "=" in argument else ("", "", argument)
        if not (Path(path).is_file() and os.access(path, os.X_OK)):
            raise ValueError(f"{path} is not a program: run `cargo build --release`, or give --binary")
        if (resolved := str(Path(path).resolve())) in binaries:
            raise ValueError(f"{path} is given twice")
        binaries[resolved] = label or ("breakerd" if len(arguments) == 1 else path)
    return binaries


def add_peers(parser: argparse.ArgumentParser, *usual: str, choices: Iterable[str] = PEERS) -> None:
    """Adds --peers.

    Its default expects nginx and HAProxy, which Debian has, and includes the other usual peers only if they are
    installed.
    """
    default = [peer for peer in usual if peer in PEER_TITLES or installed(program_name(peer))]
    description = f"on PATH, or named by a variable such as ENVOY (default: {' '.join(default)})"
    parser.add_argument("--peers", nargs="*", choices=list(choices), default=default, help=description)


def add_rows(parser: argparse.ArgumentParser, rows: Iterable[str]) -> None:
    parser.add_argument("--rows", nargs="+", choices=list(rows), default=list(rows), help="default: all")


def add_timing(parser: argparse.ArgumentParser, full: tuple[int, int], quick: tuple[int, int]) -> None:
    """Adds --rounds and --seconds. `full` and `quick` each give a number of rounds and a measurement's seconds."""
    parser.add_argument("--rounds", type=positive, help=f"default: {full[0]}, or {quick[0]} with --quick")
    parser.add_argument("--seconds", type=positive, help=f"of each (default: {full[1]}, or {quick[1]} with --quick)")
    parser.set_defaults(full_timing=full, quick_timing=quick)
