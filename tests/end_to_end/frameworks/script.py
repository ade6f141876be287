"""What a scripted model does: two looks for absent files, a slow cell, and a question about its variable."""

import re
import sys

STEPS = [
    ("read_file", {"path": "absent.csv"}),
    ("read_file", {"path": "missing.csv"}),
    ("run_code", {"code": f"import time; print('begun'); time.sleep({sys.argv[1]}); y = 6; 'slept'"}),
    ("run_code", {"code": "print('the answer is', y * 7)"}),
]


class Script:
    def __init__(self):
        self._steps = iter(STEPS)
        self._job_id = None

    def next_call(self, last_result):
        """Prints what the model was given, and returns its next call, or None when it is done."""
        print(repr(last_result))
        if named := re.search(r"job_id=(\w+\.\d+)", last_result):
            self._job_id = named[1]
        if "still running" in last_result.lower():
            return "job", {"job_id": self._job_id, "wait_s": 60}
        return next(self._steps, None)
