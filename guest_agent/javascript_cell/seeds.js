// Gives a fork its own random numbers. Neither V8's generator nor OpenSSL's can be seeded again from here, so
// in a copy the kernel's numbers replace theirs.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const { syncBuiltinESMExports } = require("node:module");

const numbers = new BigUint64Array(4096);
let left = 0;
let ours = Math.random;
let isCopy = false;

/** Fills a buffer or a typed array, or a range of its elements. */
function fill(target, offset = 0, count = undefined) {
  const unit = target.BYTES_PER_ELEMENT ?? 1;
  const start = (target.byteOffset ?? 0) + offset * unit;
  const length = count === undefined ? target.byteLength - offset * unit : count * unit;
  const bytes = new Uint8Array(target.buffer ?? target, start, length);
  const device = fs.openSync("/dev/urandom", "r");
  for (let done = 0; done < bytes.length; ) done += fs.readSync(device, bytes, done, bytes.length - done);
  fs.closeSync(device);
  return target;
}

function nextNumber() {
  if (!left) left = fill(numbers).length;
  return numbers[--left];
}

function random() {
  return Number(nextNumber() >> 11n) / 2 ** 53;
}

function integer(min, max) {
  if (max === undefined) [min, max] = [0, min];
  const range = BigInt(max - min);
  let number;
  // The top of the numbers would favour the low results.
  do number = nextNumber();
  while (number >= 2n ** 64n - (2n ** 64n % range));
  return min + Number(number % range);
}

function uuid() {
  const bytes = fill(Buffer.alloc(16));
  bytes[6] = (bytes[6] & 0x0f) | 0x40;
  bytes[8] = (bytes[8] & 0x3f) | 0x80;
  return bytes.toString("hex").replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

/** Lets Node's function check the arguments and do its work, and in a copy passes the result through `redraw`. */
function redrawInCopies(owner, name, redraw) {
  const plain = owner[name];
  const replacement = function (...given) {
    if (!isCopy) return plain.apply(this, given);
    if (typeof given.at(-1) !== "function") return redraw(plain.apply(this, given), given);
    const callback = given.pop();
    return plain.call(this, ...given, (error, result) => callback(error, error ? result : redraw(result, given)));
  };
  Object.defineProperty(replacement, "name", { value: name });
  Object.defineProperty(owner, name, { value: replacement, writable: true, configurable: true, enumerable: true });
}

// From the start, since a program may keep these functions in variables of its own.
redrawInCopies(crypto, "randomBytes", (bytes) => fill(bytes));
redrawInCopies(crypto, "randomFill", (_, given) => fill(...given));
redrawInCopies(crypto, "randomFillSync", (_, given) => fill(...given));
redrawInCopies(crypto, "randomInt", (_, given) => integer(...given));
redrawInCopies(crypto, "randomUUID", uuid);
redrawInCopies(Object.getPrototypeOf(crypto.webcrypto), "getRandomValues", (array) => fill(array));
redrawInCopies(Object.getPrototypeOf(crypto.webcrypto), "randomUUID", uuid);
syncBuiltinESMExports();

exports.renewSeeds = () => {
  isCopy = true;
  left = 0;
  // A program that put its own function there has seeded it.
  if (Math.random === ours) Math.random = ours = random;
};
