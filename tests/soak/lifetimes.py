"""What one client does with a sandbox, and what it accepts in return."""

import asyncio
import os
from contextlib import suppress

from vmpool import AtCapacity, CallLost, HostError, SandboxGone
from vmpool.deadlines import SCALE

PATIENCE_S = 120 * SCALE


class Lifetime:
    """Every answer must hold this lifetime's own mark, and show that each step ran exactly once."""

    def __init__(self, client, chance, ledger):
        self.client, self.chance, self.ledger = client, chance, ledger
        self.mark = os.urandom(8).hex()
        self.machine = None

    async def ask(self, call):
        """Refusals are tried again, since nothing ran."""
        async with asyncio.timeout(PATIENCE_S):
            while True:
                try:
                    self.ledger.counts["calls"] += 1
                    return await call()
                except AtCapacity as error:
                    self.ledger.counts["refusals"] += 1
                    await asyncio.sleep(error.retry_after_s)

    async def live(self):
        try:
            await (self.once() if self.chance.random() < 0.2 else self.lasting())
        except SandboxGone as error:
            self.ledger.note_loss(self.machine, error)
        except HostError as error:
            self.ledger.note_failure(error)
        self.ledger.counts["lifetimes"] += 1

    async def once(self):
        code = f"import os, time; time.sleep({self.chance.uniform(0, 0.3)}); os.environ['MARK']"
        try:
            cell = await self.ask(lambda: self.client.run_code(code, env={"MARK": self.mark}))
            assert cell.value == repr(self.mark), cell
        except CallLost:
            self.ledger.counts["calls lost, in a fresh sandbox"] += 1

    async def lasting(self):
        box = await self.ask(lambda: self.client.create(env={"MARK": self.mark}))
        made = [box]
        try:
            self.machine = self.ledger.machine_of(box.id)
            steps = await self.step(box, 0)
            await self.ask(lambda: box.write_file("file", self.mark * 20_000))
            turn = self.chance.random()
            if turn < 0.04:
                made += await self.ask(box.fork)
                box, self.machine = made[1], self.ledger.machine_of(made[1].id)
            elif turn < 0.08:
                await self.ask(box.pause)
                self.machine = None
            for _ in range(2):
                steps = await self.step(box, steps)
            assert await self.ask(lambda: box.read_file("file")) == self.mark.encode() * 20_000
            done = await self.ask(lambda: box.run_command("cat steps"))
            assert done.stdout == self.mark * steps, done
        finally:
            for own in made:
                await self.ask(own.kill)

    async def step(self, box, steps):
        """Gives the number of steps so far."""
        code = (
            "import os, time; mark = os.environ['MARK']; steps = globals().get('steps', 0) + 1\n"
            "with open('steps', 'a') as file: file.write(mark)\n"
            f"print(mark, flush=True); time.sleep({self.chance.uniform(0, 0.3)}); print(steps); steps"
        )
        heard = []
        with suppress(CallLost):
            cell = await self.ask(lambda: box.run_code(code, on_output=lambda _, text: heard.append(text)))
            assert (cell.value, cell.stdout) == (str(steps + 1), f"{self.mark}\n{steps + 1}\n"), cell
            assert "".join(heard) == cell.stdout
            return steps + 1
        self.ledger.counts["calls lost, in a lasting sandbox"] += 1
        found = int((await self.ask(lambda: box.run_code("globals().get('steps', 0)"))).value)
        assert found in (steps, steps + 1)
        return found
