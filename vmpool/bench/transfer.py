"""Measures how fast a file moves."""

import hashlib
import io
import random
from collections.abc import Callable
from functools import partial

from vmpool.bench.bare import bare_runtime
from vmpool.bench.figures import Figure, Goal, check, timed_ms
from vmpool.bench.harness import Harness


def files(harness: Harness) -> None:
    """Measures an upload and a download, against raw bytes over the same kind of channel."""
    mib, count = min(harness.size(256, 8), harness.pool.disk_mib // 2), harness.size(15, 1)
    content = random.Random(0).randbytes(1 << 20) * mib
    digest, received = hashlib.sha256(content).hexdigest(), io.BytesIO(content)

    def rate(measure_ms: Callable[[], float]) -> Callable[[], float]:
        return lambda: 1000 * mib / measure_ms()

    def raw_ms(inward: bool) -> float:
        return timed_ms(lambda: guest.relay(len(content), inward), b"k")

    def upload_ms() -> float:
        box.run_command("rm -f file")
        elapsed_ms = timed_ms(lambda: box.write_file("file", content), None)
        check(box.run_command("sha256sum <file").stdout[:64], digest)
        return elapsed_ms

    def download_ms() -> float:
        received.getbuffer()[:] = bytes(len(content))
        received.seek(0)
        elapsed_ms = timed_ms(lambda: box.download("file", received), None)
        check(hashlib.sha256(received.getbuffer()).hexdigest(), digest)
        return elapsed_ms

    with harness.daemon(ready=0) as daemon, daemon.client.create() as box:
        bare, snapshot = bare_runtime(harness), harness.home / "for-bytes"
        snapshot.mkdir()
        bare.snapshot_relay(snapshot)
        with bare.restore(snapshot) as guest:
            guest.ping()
            for way, ours_ms in (("in", upload_ms), ("out", download_ms)):
                measures = {
                    f"{mib} MiB file, {way}": rate(ours_ms),
                    f"raw bytes {way}": rate(partial(raw_ms, way == "in")),
                }
                ours, raw = harness.sample_in_turn(count, measures, "MiB/s")
                harness.results.figures.append(Figure(ours, raw, [Goal("at least", 0.5)]))
