"""How fast a file moves."""

import hashlib
import io
import random
from collections.abc import Callable

from vmpool.bench.bare import bare_runtime
from vmpool.bench.figures import Figure, Goal, Series, check, timed_ms
from vmpool.bench.rig import Rig


def files(rig: Rig) -> None:
    mib, count = min(rig.size(256, 8), rig.pool.disk_mib // 2), rig.size(7, 1)
    content = random.Random(0).randbytes(1 << 20) * mib
    digest, received = hashlib.sha256(content).hexdigest(), io.BytesIO(content)

    def rate(name: str, measure_ms: Callable[[], float]) -> Series:
        return Series(name, "MiB/s", [1000 * mib / ms for ms in rig.sample(name, count, measure_ms).samples])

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

    with rig.daemon(ready=0) as daemon, daemon.client.create() as box:
        ours = [rate(f"{mib} MiB file, in", upload_ms), rate(f"{mib} MiB file, out", download_ms)]
    bare, snapshot = bare_runtime(rig), rig.home / "for-bytes"
    snapshot.mkdir()
    bare.snapshot_relay(snapshot)
    with bare.restore(snapshot) as guest:
        guest.ping()
        raw = [
            rate("raw bytes in", lambda: timed_ms(lambda: guest.relay(len(content), inward=True), b"k")),
            rate("raw bytes out", lambda: timed_ms(lambda: guest.relay(len(content), inward=False), b"k")),
        ]
    rig.results.figures += [Figure(*pair, [Goal("at least", 0.5)]) for pair in zip(ours, raw, strict=True)]
