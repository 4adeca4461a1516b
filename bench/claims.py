"""Holds a day's claims at 10 a second in 128 MiB, alone and in a fleet, and measures what they take in Valkey.

The route refuses repeats, with keep_keys = "24h". A claim can stay for an eighth longer than that, so the run sends 27
hours' worth, at full speed. The first order must still be refused at the end. Then Valkey restarts with its data, and
is emptied, and the run times how long new payments stop. It also times how long they wait after `kill -9`, from the
next start, and that must be under a second. Needs nginx, wrk, openssl and valkey-server.
"""

import argparse
import time
from dataclasses import replace

from harness.process import Sandbox, program, wait_for
from harness.process import run as run_program
from harness.servers import Valkey
from harness.sidecar import Sidecar
from rig.call import CHARGE, connect, exchange, expect
from rig.confine import confinement
from rig.load import send_calls
from rig.options import Options
from rig.peers import Job
from rig.report import machine, number, table
from rig.targets import Settings, scratch, sidecar
from rig.upstream import fast_gateway

MIB = 1 << 20
CLAIMS = 27 * 3600 * 10
SETTINGS = Settings(top='max_memory = "128MiB"', defaults='repeats = "refuse"\nkeep_keys = "24h"')
LONGEST_START = 1
FIRST_ORDER = CHARGE.fresh()


def call(server: Sidecar, request: bytes) -> bytes:
    with connect(server.port) as connection:
        return exchange(connection, request)


def ask(valkey: Valkey, *command: str) -> str:
    return run_program(program("valkey-cli"), "-h", "127.0.0.1", "-p", str(valkey.port), *command)


def used_memory(valkey: Valkey) -> int:
    return int(ask(valkey, "INFO", "memory").partition("used_memory:")[2].split()[0])


def fill(server: Sidecar, claims: int) -> list[str]:
    """Sends the claims, checks that none was refused or forgotten, and returns the sidecar's figures."""
    expect(call(server, FIRST_ORDER))
    began = time.monotonic()
    send_calls(server, claims, seconds=1200)
    per_second = claims / (time.monotonic() - began)
    expect(call(server, FIRST_ORDER), b"duplicate")
    expect(call(server, CHARGE.fresh()))
    if server.metric("breakerd_calls_total", outcome="success") < claims or server.metric(
        "breakerd_claims_dropped_total"
    ):
        raise SystemExit("some claims were refused or dropped")
    used = server.metric("breakerd_journal_used_ratio", kind="claims")
    return [number(per_second), f"{number(server.process.peak_mib())} MiB", f"{used:.2f}"]


def seconds_until_flowing(server: Sidecar, began: float) -> float:
    while not call(server, CHARGE.fresh()).startswith(b"HTTP/1.1 200 "):
        if time.monotonic() > began + 120:
            raise SystemExit("payments did not flow again")
        time.sleep(0.02)
    waited = time.monotonic() - began
    expect(call(server, FIRST_ORDER), b"duplicate")
    return waited


def after_kill(server: Sidecar, binary: str, sandbox: Sandbox, under: tuple[str, ...]) -> tuple[Sidecar, str]:
    """Kills the sidecar and starts it again. Returns the new one, and how long its first payment had to wait."""
    server.kill_when_recorded(sandbox.folder)
    began = time.monotonic()
    server = Sidecar.start(sandbox, binary, server.process.folder / "proxy.toml", under=under)
    waited = seconds_until_flowing(server, began)
    return server, f"{waited:.2f} s" + ", **missed**" * (waited >= LONGEST_START)


def with_folder_in(sandbox: Sandbox) -> Settings:
    return replace(SETTINGS, top=f'{SETTINGS.top}\nstate_dir = "{sandbox.new_folder()}"')


def alone(binary: str, job: Job, sandbox: Sandbox, under: tuple[str, ...], claims: int) -> list[str]:
    with sidecar(binary, job, with_folder_in(sandbox), under=under) as server:
        return [*fill(server, claims), after_kill(server, binary, sandbox, under)[1], "", "", ""]


def in_fleet(binary: str, job: Job, sandbox: Sandbox, under: tuple[str, ...], claims: int) -> list[str]:
    arguments = ("--save", "", "--dir", str(sandbox.new_folder()))
    valkey = Valkey(sandbox, *arguments)
    empty = used_memory(valkey)
    settings = replace(with_folder_in(sandbox), tables=f'[fleet]\nurl = "{valkey.url}"')
    with sidecar(binary, job, settings, under=under) as first:
        figures = fill(first, claims)
        taken = used_memory(valkey) - empty
        server, start = after_kill(first, binary, sandbox, under)
        wait_for(lambda: server.journal()["fleet_connected"], "the replica to give Valkey its keys")
        ask(valkey, "SHUTDOWN", "SAVE")
        valkey.process.child.wait()
        valkey = Valkey(sandbox, *arguments, port=valkey.port)
        after_restart = seconds_until_flowing(server, time.monotonic())
        ask(valkey, "FLUSHALL")
        after_loss = seconds_until_flowing(server, time.monotonic())
        in_valkey = f"{number(taken / MIB)} MiB, {taken // claims} B each"
        return [*figures, start, in_valkey, f"{after_restart:.1f} s", f"{after_loss:.1f} s"]


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since `--quick` is enough: it sends a twentieth of the claims."""


def run(options: Options) -> bool:
    claims, lines = CLAIMS // 20 if options.quick else CLAIMS, []
    with fast_gateway() as upstream, confinement(128 * MIB) as within:
        for binary, label in options.binaries.items():
            for title, measure in (("alone", alone), ("in a fleet", in_fleet)):
                with scratch() as sandbox:
                    lines.append([f"{label}, {title}", *measure(binary, upstream.http, sandbox, within.under, claims)])
    print(f"{claims:,} claims from 64 connections, on {machine()}.\n")
    sidecar_columns = ["claims a second", "peak resident memory", "used ratio", "wait after a kill"]
    table(["", *sidecar_columns, "in Valkey", "stop after a restart", "stop after a loss"], lines)
    return not any("missed" in cell for line in lines for cell in line)
