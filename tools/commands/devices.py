"""List the devices of this machine, and the target that fits each."""

import argparse

from ..._base import machine
from ..._base.errors import DeviceError
from ..._runtime import discovery
from .. import terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def main(arguments: argparse.Namespace) -> int:
    present, absent = [], {}
    for kind in discovery.KINDS:
        try:
            present += discovery.devices(kind)
        except DeviceError as error:
            absent[kind] = str(error)
    if arguments.json:
        devices = [{"name": d.name, "target": d.target, "description": d.description} for d in present]
        terminal.say_json({"devices": devices, "cpu_threads": machine.core_count(), "unavailable": absent})
        return 0
    threads = f", {terminal.counted(machine.core_count(), 'core')}"
    rows = [[d.name, d.target, d.description + (threads if d.kind == "cpu" else "")] for d in present]
    terminal.say_table([["device", "target", "description"], *rows])
    for kind, reason in absent.items():
        terminal.say(f"{kind} is unavailable: {reason.splitlines()[0]}")
    return 0
