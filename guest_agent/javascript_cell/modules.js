// Loads modules as if the cell were a file in the working directory, and loads again those that have changed.
"use strict";

const fs = require("node:fs");
const { createRequire } = require("node:module");
const path = require("node:path");
const vm = require("node:vm");

let directory = process.cwd();
const loadedAt = new Map();

function currentFile() {
  try {
    directory = process.cwd();
  } catch {
    // It was deleted, and the last one that existed will do.
  }
  return path.join(directory, "cell.js");
}

const changedAt = (file) => fs.statSync(file, { throwIfNoEntry: false })?.mtimeMs;
const isTheUsers = (file) => !file.includes("/node_modules/") && !file.startsWith(path.dirname(__dirname));

function requireFromHere(name) {
  if ([...loadedAt].some(([file, then]) => changedAt(file) !== then)) {
    // All of them, since any may hold on to the one that changed.
    for (const file of loadedAt.keys()) delete require.cache[file];
    loadedAt.clear();
  }
  try {
    return createRequire(currentFile())(name);
  } finally {
    for (const file of Object.keys(require.cache).filter(isTheUsers)) {
      if (!loadedAt.has(file) && !file.endsWith(".node")) loadedAt.set(file, changedAt(file));
    }
  }
}
Object.assign(requireFromHere, createRequire(currentFile()));

function importFromHere(specifier, options) {
  const load = vm.compileFunction("return import(specifier, options)", ["specifier", "options"], {
    filename: currentFile(),
    importModuleDynamically: vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER,
  });
  const version = /^\.{0,2}\//.test(specifier) && changedAt(path.resolve(directory, specifier));
  return load(version ? `${specifier}?changed=${version}` : specifier, options);
}

module.exports = { currentFile, importFromHere, requireFromHere };
