// Turns a cell's value into text, or into data.
"use strict";

const util = require("node:util");

const isPlain = (value) => Array.isArray(value) || [Object.prototype, null].includes(Object.getPrototypeOf(value));

/** Shows data whole. Other objects, such as a socket, lead to half of the runtime. */
function asText(value) {
  const depth = value !== null && isPlain(value) ? 64 : 4;
  return util.inspect(value, { depth, maxArrayLength: null, maxStringLength: null });
}

/** Throws for whatever JSON.stringify would drop or change in silence. */
function asJson(value) {
  const check = (_, part) => {
    const isData =
      typeof part === "object"
        ? part === null || !(Symbol.iterator in part || part instanceof Error) || Array.isArray(part)
        : ["string", "boolean", "undefined"].includes(typeof part) || Number.isFinite(part);
    if (!isData) throw new TypeError(`it holds ${util.inspect(part, { depth: -1 }).slice(0, 80)}`);
    return part;
  };
  try {
    return JSON.stringify(value ?? null, check);
  } catch (error) {
    throw new TypeError(`The cell's value is not JSON: ${error.message}.`);
  }
}

module.exports = { asJson, asText };
