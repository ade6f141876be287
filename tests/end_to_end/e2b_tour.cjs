// Uses each part of E2B's JavaScript SDKs once. The environment names the daemon.
"use strict";

const assert = require("node:assert/strict");
const { setTimeout: sleep } = require("node:timers/promises");
const { Sandbox } = require("@e2b/code-interpreter");

const named = (name) => (error) => error.name === name || assert.fail(error);

async function until(condition) {
  for (let tries = 0; !(await condition()); tries++) {
    assert.ok(tries < 2000, `never came true: ${condition}`);
    await sleep(10);
  }
}

async function commands(box) {
  assert.equal((await box.commands.run("echo $A $(sudo id -un)")).stdout, "b root\n");
  await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
  const echo = await box.commands.run("cat", { background: true, stdin: true });
  assert.deepEqual((await box.commands.list()).map(({ pid }) => pid), [echo.pid]);
  await echo.disconnect();
  const again = await box.commands.connect(echo.pid);
  await box.commands.sendStdin(echo.pid, "é");
  await box.commands.closeStdin(echo.pid);
  assert.equal((await again.wait()).stdout, "é");
  let screen = "";
  const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) });
  await box.pty.resize(terminal.pid, { cols: 99, rows: 30 });
  await box.pty.sendInput(terminal.pid, Buffer.from("echo width=$(tput cols)\n"));
  await until(() => screen.includes("width=99"));
  assert.ok(await terminal.kill());
}

async function files(box) {
  const events = [];
  assert.ok(await box.files.makeDir("d"));
  const watch = await box.files.watchDir("d", (event) => events.push(`${event.type} ${event.name}`));
  const names = ['a "b" é', "c"];
  await box.files.write(names.map((name) => ({ path: `d/${name}`, data: name })));
  await until(() => events.includes("write c"));
  await watch.stop();
  assert.deepEqual((await box.files.list("d")).map(({ name }) => name), names);
  await box.files.rename("d/c", "d/with space");
  await box.files.write("empty", "", { user: "root" });
  assert.equal(await box.files.read("/root/empty"), "");
  const url = await box.downloadUrl("d/with space", { useSignatureExpiration: 60 });
  assert.equal(await (await fetch(url)).text(), "c");
  await box.files.remove("d");
  await assert.rejects(box.files.read("d/with space"), named("FileNotFoundError"));
}

async function cells(box) {
  const lines = [];
  const first = await box.runCode("x = 42; print(x); [x, float('nan')]", { onStdout: ({ line }) => lines.push(line) });
  assert.deepEqual([lines, first.results[0].json], [["42\n"], [42, null]]);
  const context = await box.createCodeContext({ language: "javascript", cwd: "/tmp" });
  assert.equal((await box.runCode("process.cwd() + process.env.B", { context, envs: { B: "!" } })).text, "/tmp!");
  await box.removeCodeContext(context);
  assert.equal((await box.runCode("1 / 0")).error.name, "ZeroDivisionError");
  const drawn = await box.runCode("import matplotlib.pyplot as plt; plt.bar(['a'], [2]); plt.show()");
  assert.deepEqual(drawn.results[0].chart.elements, [{ label: "a", group: "Group 0", value: 2 }]);
  await assert.rejects(box.runCode("import time; time.sleep(99)", { timeoutMs: 500 }), named("TimeoutError"));
}

async function lives(box) {
  const listed = await Sandbox.list({ query: { metadata: { "k y": "a&b" } } }).nextItems();
  assert.deepEqual(listed.map(({ sandboxId }) => sandboxId), [box.sandboxId]);
  await box.setTimeout(900_000);
  assert.ok((await box.getInfo()).endAt - Date.now() > 800_000);
  assert.ok((await box.getMetrics())[0].memUsed > 0);
  assert.ok(await box.pause());
  const resumed = await Sandbox.connect(box.sandboxId);
  const { snapshotId } = await resumed.createSnapshot();
  for (const copy of [await Sandbox.create(snapshotId), ...(await resumed.fork())]) {
    assert.equal((await copy.runCode("x")).text, "42");
    await copy.kill();
  }
  assert.ok(await Sandbox.deleteSnapshot(snapshotId));
  const sleeper = await box.commands.run("sleep 99", { background: true });
  const ended = assert.rejects(sleeper.wait(), /sandbox was killed/);
  await box.kill();
  await ended;
  assert.equal(await box.isRunning(), false);
  await assert.rejects(Sandbox.connect(box.sandboxId), named("SandboxNotFoundError"));
}

async function main() {
  const box = await Sandbox.create({ envs: { A: "b" }, metadata: { "k y": "a&b" } });
  try {
    for (const part of [commands, files, cells, lives]) {
      await part(box);
      console.log(part.name);
    }
  } finally {
    await box.kill();
  }
}

main();
