// Node's console has no `import`, so both of its forms are turned into calls of `__import`.

const { Module } = require("node:module");

// This finds packages as a module in the working directory would.
const inWorkingDirectory = new Module("cell");
const source = "module.exports = (name, options) => import(name, options)";
inWorkingDirectory._compile(source, `${process.cwd()}/cell.cjs`);
globalThis.__import = inWorkingDirectory.exports;

globalThis.__exported = (module, name) => {
  if (name in module) return module[name];
  throw new SyntaxError(`The module has no export named '${name}'`);
};

function* nodesOf(value) {
  if (value === null || typeof value !== "object") return;
  yield value;
  for (const child of Object.values(value)) yield* nodesOf(child);
}

function toCalls({ source, specifiers, attributes = [] }) {
  const pairs = attributes.map(({ key, value }) => `${key.name ?? key.raw}: ${value.raw}`);
  const loaded = `(await __import(${source.raw}, { with: { ${pairs} } }))`;
  const bind = ({ type, local, imported }) => {
    const name = JSON.stringify(imported?.name ?? imported?.value ?? "default");
    const value = type === "ImportNamespaceSpecifier" ? loaded : `__exported(${loaded}, ${name})`;
    return `const ${local.name} = ${value};`;
  };
  return specifiers.map(bind).join(" ") || `void ${loaded};`;
}

exports.replaceImports = (code) => {
  if (!code.includes("import")) return code;
  // This is the parser of Node's own console. It needs --expose-internals.
  const { parse } = require("internal/deps/acorn/acorn/dist/acorn");
  const tree = parse(code, {
    ecmaVersion: "latest",
    allowAwaitOutsideFunction: true,
    allowImportExportEverywhere: true,
  });
  let [replaced, done] = ["", 0];
  const imports = [...nodesOf(tree)].filter(({ type }) => /^Import(Declaration|Expression)$/.test(type));
  for (const node of imports.sort((one, other) => one.start - other.start)) {
    const isDeclaration = node.type === "ImportDeclaration";
    replaced += code.slice(done, node.start) + (isDeclaration ? toCalls(node) : "__");
    done = isDeclaration ? node.end : node.start;
  }
  return replaced + code.slice(done);
};
