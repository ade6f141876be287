"""Damages sound inputs at random, and finds those that a parser does not refuse in its own way."""

import random
import time
import traceback
from contextlib import suppress

_MAX_BYTES = 64 << 10
_MOST_CPU_S = 1
_ODD = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff\xff\xff\xff",
    b"\n",
    b"\r\n",
    b" ",
    b'"',
    b"\\",
    b"${",
    b"[",
    b"\x91",
]


def mutated(seed, chance):
    data = bytearray(seed)
    for _ in range(chance.choice([1, 1, 2, 3, 8])):
        start = chance.randrange(len(data) + 1)
        end = start + chance.choice([0, 1, 1, 1, 2, 4, 16])
        elsewhere = chance.randrange(len(seed))
        data[start:end] = chance.choice(
            [
                b"",
                chance.randbytes(end - start),
                chance.choice(_ODD),
                chance.choice(_ODD) * chance.choice([2, 40, 2000]),
                data[start:end] * chance.choice([2, 40, 2000]),
                seed[elsewhere : elsewhere + chance.randrange(40)],
            ]
        )
    return bytes(data[:_MAX_BYTES])


def finds(target, seed, count):
    """Yields each input that the parser failed on or took too long for, with what happened."""
    chance = random.Random(seed)
    for _ in range(count):
        data, began = mutated(chance.choice(target.seeds), chance), time.thread_time()
        try:
            with suppress(*target.refusals):
                target.parse(data)
        except Exception:
            yield data, "".join(traceback.format_exc(-2).splitlines(keepends=True)[1:])[:600]
        if time.thread_time() - began > _MOST_CPU_S:
            yield data, "It took more than a second."
