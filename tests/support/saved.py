"""A state that every kind of copy must keep, and ways to reach into what is saved."""

import dataclasses

from tests.support.guest import output_of, running, value_of
from vmpool.saved.manifest import Manifest


def furnish(box):
    value_of(box, "kept = [42]")
    output_of(box, "echo mine >file; sleep 9999 &")


def has_its_state(box):
    return (value_of(box, "kept[0]"), box.read_file("file"), running(box, "sleep")) == ("42", b"mine\n", 1)


def directory_of(daemon, name):
    (directory,) = daemon.home.glob(f"saved/*-{name}")
    return directory


def largest_file(directory):
    return max(directory.iterdir(), key=lambda path: path.stat().st_blocks)


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(middle := path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(middle)
        file.write(bytes([byte ^ 1]))


def rewrite_manifest(directory, **fields):
    dataclasses.replace(Manifest.read(directory), **fields).write(directory)
