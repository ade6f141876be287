from tests.soak.run import soak
from tests.support.daemon import share_snapshots


async def test_a_short_soak(daemon, runtime, tmp_path):
    share_snapshots(daemon.home, tmp_path)
    counts = await soak(tmp_path, lifetimes=100, clients=32, seed=0, runtime=runtime, every=60)
    assert counts["lifetimes"] == 100
    assert counts["daemons killed"] and counts["runtime processes killed"]
