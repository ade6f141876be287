// Runs JavaScript cells one after another in the global scope, as a browser's console does.
"use strict";

const asyncHooks = require("node:async_hooks");
const fs = require("node:fs");
const inspector = require("node:inspector");
const net = require("node:net");
const path = require("node:path");
const util = require("node:util");
const vm = require("node:vm");
const { currentFile, importFromHere, requireFromHere } = require("./modules.js");
const { HELPERS, rewrite } = require("./rewrite.js");
const { renewSeeds } = require("./seeds.js");
const { asJson, asText } = require("./values.js");

const REQUEST_FD = 3;
const REPLY_FD = 4;
const TEXT_PIECE_BYTES = 1 << 18;
const JSON_PART = "application/vnd.vmpool.value+json";
const MAX_JSON_BYTES = 32 << 20;
const REQUESTS_WAIT_MS = 2000;
const isTypeScript = process.argv[2] === "typescript";

class Exit extends Error {}

const session = new inspector.Session();
session.connect();
const spareStreams = ["r", "w", "w"].map((mode, fd) => fs.openSync(`/proc/self/fd/${fd}`, mode));
let cell = null;
let sandboxEnv = "{}";
let generation;
let handedOver;

function send(header, payload = Buffer.alloc(0)) {
  const encoded = Buffer.from(JSON.stringify(header));
  const lengths = Buffer.alloc(8);
  lengths.writeUInt32BE(encoded.length, 0);
  lengths.writeUInt32BE(payload.length, 4);
  const message = Buffer.concat([lengths, encoded, payload]);
  for (let sent = 0; sent < message.length; ) sent += fs.writeSync(REPLY_FD, message, sent);
}

function sendText(stream, text) {
  const data = Buffer.from(text);
  for (let start = 0; start < data.length; start += TEXT_PIECE_BYTES) {
    send({ type: "text", stream }, data.subarray(start, start + TEXT_PIECE_BYTES));
  }
}

/** Turns the inspector's description of a value back into the value. */
function localValue(remote) {
  if (remote.unserializableValue) return vm.runInThisContext(remote.unserializableValue);
  if (!remote.objectId) return remote.value;
  session.post("Runtime.callFunctionOn", {
    objectId: remote.objectId,
    functionDeclaration: `function (value) { ${HELPERS}.handOver(value); }`,
    arguments: [{ objectId: remote.objectId }],
  });
  return handedOver;
}

function withoutTypes(source) {
  const settings = JSON.stringify({ compilerOptions: { preserveValueImports: true } });
  const options = ["--loader=ts", "--sourcefile=cell", "--color=false", "--log-level=error", `--tsconfig-raw=${settings}`];
  const done = require("node:child_process").spawnSync("esbuild", options, { input: source, encoding: "utf8", cwd: "/", maxBuffer: Infinity });
  if (done.error) throw new Error("TypeScript needs the program esbuild, which this sandbox lacks");
  if (done.status) throw new SyntaxError(done.stderr.trim());
  return done.stdout;
}

const countRequests = () => process.getActiveResourcesInfo().filter((kind) => /Req|ProcessWrap/.test(kind)).length;

/** Waits for what a script would not have ended without: its promises, and its calls that take a callback. */
async function settle(value, promises, earlierRequests) {
  const outcome = util.types.isPromise(value) ? await value : value;
  await Promise.all(promises);
  const giveUpAt = Date.now() + REQUESTS_WAIT_MS;
  while (countRequests() > earlierRequests && Date.now() < giveUpAt) {
    await new Promise((resolve) => setTimeout(resolve, 1));
  }
  return { value: outcome };
}

/** Opens again the standard streams that a cell closed. Each takes the lowest free descriptor: its own. */
function repairStreams() {
  spareStreams.forEach((spare, fd) => {
    try {
      fs.fstatSync(fd);
    } catch {
      fs.openSync(`/proc/self/fd/${spare}`, fd ? "w" : "r");
    }
  });
}

function evaluate(source, number) {
  return new Promise((resolve, reject) => {
    const expression = `${rewrite(isTypeScript ? withoutTypes(source) : source)}\n//# sourceURL=cell-${number}`;
    helpers.begin = () =>
      session.post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" }, (error, answer) => {
        if (error) reject(error);
        else if (answer.exceptionDetails) reject(localValue(answer.exceptionDetails.exception ?? answer.result));
        else resolve({ value: localValue(answer.result) });
      });
    // Inside this call, SIGINT stops even a loop that never yields.
    vm.runInThisContext(`${HELPERS}.begin()`, { breakOnSigint: true, filename: __filename, displayErrors: false });
  });
}

function describe(error) {
  if (error instanceof Exit) {
    return error.code ? { kind: "exit", name: "exit", message: `${error.code}`, exit_code: error.code } : null;
  }
  const isError = util.types.isNativeError(error);
  const lines = util.inspect(error).split("\n");
  const ours = (line) => /^\s+at .*(javascript_cell|node:inspector|node:vm|node:internal|acorn|<anonymous>\)$)/.test(line);
  sendText("traceback", `${lines.filter((line) => !ours(line)).join("\n")}\n`);
  return {
    kind: "exception",
    name: isError ? `${error.name}` : "Error",
    message: (isError ? `${error.message}` : lines.join("\n")).slice(0, 10000),
  };
}

// A cell that is stopped while it waits would otherwise go on when its timers fire.
const timerHook = asyncHooks.createHook({
  init(id, type, _trigger, resource) {
    if (type === "Timeout" || type === "Immediate") cell?.timers.set(id, [type, resource]);
  },
  destroy: (id) => cell?.timers.delete(id),
});

function abort(reason) {
  if (!cell) return;
  for (const [type, timer] of cell.timers.values()) (type === "Timeout" ? clearTimeout : clearImmediate)(timer);
  cell.aborted = true;
  cell.reject(reason);
}

async function run(request, source) {
  if (request.generation !== (generation ?? request.generation)) renewSeeds();
  generation = request.generation;
  if (JSON.stringify(request.sandbox_env) !== sandboxEnv) {
    sandboxEnv = JSON.stringify(request.sandbox_env);
    Object.assign(process.env, request.sandbox_env);
  }
  const shadowed = Object.keys(request.env ?? {}).map((name) => [name, process.env[name]]);
  Object.assign(process.env, request.env);
  repairStreams();
  cell = { timers: new Map(), promises: [] };
  const { promises } = cell;
  const earlierRequests = countRequests();
  const aborted = new Promise((_, reject) => (cell.reject = reject));
  let error = null;
  let value;
  timerHook.enable();
  try {
    const work = evaluate(source, request.number).then((last) => settle(last.value, promises, earlierRequests));
    ({ value } = await Promise.race([aborted, work]));
    if (request.json) {
      send({ type: "display", index: 0, mime_type: JSON_PART }, Buffer.from(asJson(value)).subarray(0, MAX_JSON_BYTES + 1));
    }
    if (value !== undefined) sendText("value", asText(value));
  } catch (thrown) {
    error = describe(thrown);
  }
  // Lets callbacks that are already due write their output while it is still this cell's.
  await new Promise((resolve) => setImmediate(resolve));
  timerHook.disable();
  cell = null;
  for (const [name, old] of shadowed) {
    if (old === undefined) delete process.env[name];
    else process.env[name] = old;
  }
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  send({ type: "done", error, has_value: value !== undefined && !error });
}

const helpers = {
  handOver: (value) => (handedOver = value),
  import: importFromHere,
  track(result) {
    if (util.types.isPromise(result)) cell?.promises.push(result);
    return result;
  },
  async importNames(names, specifier, options) {
    const loaded = await importFromHere(specifier, options);
    const missing = names.find((name) => !(name in loaded));
    if (missing) throw new SyntaxError(`The module '${specifier}' has no export named '${missing}'`);
    return loaded;
  },
  /** Never settles once its cell has been stopped, so the rest of that cell never runs. */
  guard(awaited) {
    const owner = cell;
    return new Promise((resolve, reject) => {
      const unlessAborted = (settle) => (outcome) => owner?.aborted || settle(outcome);
      Promise.resolve(awaited).then(unlessAborted(resolve), unlessAborted(reject));
    });
  },
};

Object.defineProperty(globalThis, HELPERS, { value: helpers });
// Node gives this global no setter, so `import crypto from "crypto"` would silently keep the Web Crypto object.
Object.defineProperty(globalThis, "crypto", { value: require("node:crypto").webcrypto, writable: true, configurable: true });
globalThis.require = requireFromHere;
globalThis.module = { exports: {} };
globalThis.__filename = currentFile();
globalThis.__dirname = path.dirname(currentFile());
// So that a script's `if (require.main === module)` runs.
requireFromHere.main = globalThis.module;
process.execArgv = [];
process.argv.length = 1;
process.exit = (code) => {
  const exit = Object.assign(new Exit(), { code: Number(code ?? process.exitCode ?? 0) });
  process.exitCode = undefined;
  abort(exit);
  throw exit;
};
process.on("SIGPWR", renewSeeds);
process.on("SIGINT", () => abort(new Error("The cell was interrupted")));
for (const event of ["uncaughtException", "unhandledRejection"]) {
  process.on(event, (error) => {
    if (!(error instanceof Exit)) cell ? abort(error) : console.error(error);
  });
}
const { emitWarning } = process;
process.emitWarning = (warning, ...rest) => `${warning}`.includes("USE_MAIN_CONTEXT") || emitWarning(warning, ...rest);

let received = Buffer.alloc(0);
new net.Socket({ fd: REQUEST_FD, writable: false })
  .on("data", (data) => {
    received = Buffer.concat([received, data]);
    if (received.length < 8) return;
    const middle = 8 + received.readUInt32BE(0);
    if (received.length < middle + received.readUInt32BE(4)) return;
    const message = received;
    received = Buffer.alloc(0);
    run(JSON.parse(message.subarray(8, middle)), message.subarray(middle).toString());
  })
  .on("end", () => process.reallyExit(0));
