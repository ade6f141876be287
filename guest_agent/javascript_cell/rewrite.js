// Rewrites what V8's console mode lacks: `import`, `export`, and an `await` that can be interrupted.
// It also hands each top-level call's result to the runner, which waits for a promise. Line numbers never change.
"use strict";

const acorn = require("internal/deps/acorn/acorn/dist/acorn");

const HELPERS = "__vmpool__";
const OPTIONS = { ecmaVersion: "latest", allowAwaitOutsideFunction: true, allowImportExportEverywhere: true };

function importAsAssignment(node, source) {
  const fields = [];
  let whole = "";
  for (const { type, local, imported } of node.specifiers) {
    if (type === "ImportNamespaceSpecifier") whole = local.name;
    else fields.push(`${JSON.stringify(imported ? imported.name ?? imported.value : "default")}: ${local.name}`);
  }
  const attributes = source.slice(node.source.end, node.end).match(/\{.*\}/s);
  const options = attributes ? `, { with: ${attributes[0].replaceAll("\n", " ")} }` : "";
  const names = JSON.stringify(node.specifiers.flatMap(({ imported }) => imported?.name ?? []));
  const load = `await ${HELPERS}.importNames(${names}, ${node.source.raw}${options})`;
  if (whole) return `var ${whole} = ${load}, { ${fields.join(", ")} } = ${whole};`;
  return `var { ${fields.join(", ")} } = ${load};`;
}

const isACall = (node) => node.operator === "void" || ["CallExpression", "ChainExpression"].includes(node.type);

function collectEdits(node, source, inFunction, edits) {
  const replace = (start, end, text) => edits.push({ start, end, text });
  if (node.type === "ImportDeclaration") {
    const lineBreaks = source.slice(node.start, node.end).replace(/[^\n]/g, "");
    replace(node.start, node.end, importAsAssignment(node, source) + lineBreaks);
    return;
  }
  if (node.type === "ImportExpression") replace(node.start, node.start + "import".length, `${HELPERS}.import`);
  if (node.type.startsWith("Export") && node.declaration) replace(node.start, node.declaration.start, "");
  const guarded = node.type === "AwaitExpression" && !inFunction;
  const tracked = !inFunction && node.type === "ExpressionStatement" && isACall(node.expression);
  if (tracked && /^void\b/.test(source.slice(node.start, node.start + 5))) replace(node.start, node.start + "void".length, `void ${HELPERS}.track(`);
  else if (tracked) replace(node.start, node.start, `${HELPERS}.track(`);
  if (guarded) replace(node.start, node.start + "await".length, `await ${HELPERS}.guard(`);
  for (const child of Object.values(node).flat()) {
    if (child?.type) collectEdits(child, source, inFunction || node.type.includes("Function"), edits);
  }
  if (guarded) replace(node.end, node.end, ")");
  if (tracked) {
    const end = source[node.end - 1] === ";" ? node.end - 1 : node.end;
    replace(end, end, ")");
  }
}

/** Throws a SyntaxError that gives the line and column. */
function rewrite(source) {
  const edits = [];
  collectEdits(acorn.parse(source, OPTIONS), source, false, edits);
  let result = "";
  let position = 0;
  for (const { start, end, text } of edits.sort((a, b) => a.start - b.start)) {
    if (start < position) continue;
    result += source.slice(position, start) + text;
    position = end;
  }
  return result + source.slice(position);
}

module.exports = { HELPERS, rewrite };
