"""Grades 100 candidate programs at once, each in a sandbox of its own. Some loop, crash or eat memory.

Usage: python grade_programs.py [SECONDS]     (how long each may take; 20 by default)
"""

import asyncio
import sys
from collections import Counter

from vmpool import AsyncClient, AtCapacity, SandboxGone

CORRECT = "def median(values): return sorted(values)[len(values) // 2]"
FAULTY = [
    "def median(values): return values[0]",
    "def median(values): return values[len(values)]",
    "def median(values):\n    while True: pass",
    "import ctypes\ndef median(values): return ctypes.string_at(0)",
    "def median(values):\n    while True: values.append(b'm' * 50_000_000)",
]
CANDIDATES = [CORRECT] * 90 + FAULTY * 2


async def grade(client: AsyncClient, candidate: str, timeout_s: float) -> str:
    while True:
        try:
            cell = await client.run_code(f"{candidate}\nmedian([9, 1, 5])", timeout_s=timeout_s)
        except AtCapacity as error:
            await asyncio.sleep(error.retry_after_s)
        except SandboxGone as error:
            return error.reason
        else:
            # The answer is compared out here, where the candidate cannot reach it.
            return cell.error.kind if cell.error else "correct" if cell.value == "5" else "wrong"


async def main(timeout_s: float = 20) -> None:
    async with AsyncClient() as client:
        grades = await asyncio.gather(*(grade(client, candidate, timeout_s) for candidate in CANDIDATES))
    for verdict, count in sorted(Counter(grades).items()):
        print(f"{count:3} {verdict}")


if __name__ == "__main__":
    asyncio.run(main(*map(float, sys.argv[1:2])))
