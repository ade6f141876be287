// Gives a fork its own Math.random. V8's cannot be seeded again, so the kernel's numbers replace it.
"use strict";

const fs = require("node:fs");

const numbers = new BigUint64Array(4096);
let left = 0;
let ours = Math.random;

function random() {
  if (!left) {
    const device = fs.openSync("/dev/urandom", "r");
    fs.readSync(device, numbers);
    fs.closeSync(device);
    left = numbers.length;
  }
  return Number(numbers[--left] >> 11n) / 2 ** 53;
}

exports.renewSeeds = () => {
  left = 0;
  // A program that put its own function there has seeded it.
  if (Math.random === ours) Math.random = ours = random;
};
