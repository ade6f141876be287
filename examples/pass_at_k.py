"""Grades a model's answers to problems in HumanEval's format, and prints pass@k.

Usage: python pass_at_k.py PROBLEMS.jsonl[.gz] [SAMPLES.jsonl[.gz]] [--isolation process] [-k 1 10 100]

A problem has `task_id`, `prompt`, `test` and `entry_point`. A sample has `task_id` and `completion`. Without
samples, each problem's `canonical_solution` is graded.
"""

import argparse
import gzip
import json
import math
import secrets
import sys
from collections import Counter
from collections.abc import Iterator

from vmpool import Client, Program


def read(path: str) -> Iterator[dict[str, str]]:
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as lines:
        yield from (json.loads(line) for line in lines if line.strip())


def pass_at(k: int, samples: int, passed: int) -> float:
    """Returns the chance that k of a problem's samples, drawn at random, hold one that passes."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("problems")
    parser.add_argument("samples", nargs="?")
    parser.add_argument("--isolation", choices=["sandbox", "process"], default="sandbox")
    parser.add_argument("--timeout", type=float, default=10)
    parser.add_argument("-k", type=int, nargs="+", default=[1, 10, 100])
    options = parser.parse_args()

    problems = {problem["task_id"]: problem for problem in read(options.problems)}
    if options.samples:
        samples = [(sample["task_id"], sample["completion"]) for sample in read(options.samples)]
    else:
        samples = [(task, problem["canonical_solution"]) for task, problem in problems.items()]
    if unknown := {task for task, _ in samples} - problems.keys():
        sys.exit(f"{options.problems} has no problem {min(unknown)!r}.")

    # An answer that calls exit(0) ends well too, but never prints this.
    proof = secrets.token_hex()

    def program(task: str, completion: str) -> Program:
        problem = problems[task]
        ending = f"check({problem['entry_point']})\nprint({proof!r})"
        return Program(
            f"{problem['prompt']}{completion}\n{problem['test']}\n{ending}", timeout_s=options.timeout
        )

    counts, passes = Counter(task for task, _ in samples), Counter[str]()
    with Client() as client:
        programs = (program(*sample) for sample in samples)
        results = client.run_batch(programs, isolation=options.isolation, max_output_bytes=4096)
        for (task, _), done in zip(samples, results, strict=True):
            if done.failure:
                sys.exit(f"A sample for {task} could not be judged: {done.failure}")
            passes[task] += done.exit_code == 0 and done.stdout.endswith(f"{proof}\n")

    print(f"{passes.total()} of {len(samples)} samples pass")
    for k in options.k:
        if k <= min(counts.values(), default=0):
            print(
                f"pass@{k} {sum(pass_at(k, counts[task], passes[task]) for task in counts) / len(counts):.4f}"
            )


if __name__ == "__main__":
    main()
