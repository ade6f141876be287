// Runs JavaScript cells one after another in the global scope, as a browser's console does.
"use strict";

const asyncHooks = require("node:async_hooks");
const fs = require("node:fs");
const inspector = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const path = require("node:path");
const util = require("node:util");
const vm = require("node:vm");
const { HELPERS, rewrite } = require("./rewrite.js");
const { renewSeeds } = require("./seeds.js");

const REQUEST_FD = 3;
const REPLY_FD = 4;
const TEXT_PIECE_BYTES = 1 << 18;

class Exit extends Error {}

const session = new inspector.Session();
session.connect();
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

function evaluate(source, number) {
  return new Promise((resolve, reject) => {
    const expression = `${rewrite(source)}\n//# sourceURL=cell-${number}`;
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
  cell = { timers: new Map() };
  const aborted = new Promise((_, reject) => (cell.reject = reject));
  let error = null;
  let value;
  timerHook.enable();
  try {
    ({ value } = await Promise.race([aborted, evaluate(source, request.number)]));
    if (value !== undefined) sendText("value", util.inspect(value, { depth: 4, maxStringLength: null }));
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
  send({ type: "done", error, has_value: value !== undefined });
}

const asIfIn = () => path.join(process.cwd(), "cell.js");

function importFromHere(specifier, options) {
  const loader = vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER;
  const load = vm.compileFunction("return import(specifier, options)", ["specifier", "options"], {
    filename: asIfIn(),
    importModuleDynamically: loader,
  });
  return load(specifier, options);
}

const helpers = {
  handOver: (value) => (handedOver = value),
  import: importFromHere,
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
globalThis.require = Object.assign((name) => createRequire(asIfIn())(name), createRequire(asIfIn()));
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
