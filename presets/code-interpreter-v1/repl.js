// Evaluates each request from one descriptor as a console would, and answers on another.
// A request is JSON that ends in a NUL, and an answer is a line with a JSON array of events.

const { writeFileSync } = require("node:fs");
const { Session } = require("node:inspector/promises");
const { createRequire } = require("node:module");
const { Socket } = require("node:net");
const { inspect, types } = require("node:util");
const { replaceImports } = require("./imports.js");

const [requests, answers] = process.argv.slice(2).map(Number);
const session = new Session();
session.connect();
globalThis.require = createRequire(`${process.cwd()}/`);
// A failure in a timer or a promise must not end the context.
process.on("uncaughtException", (error) => console.error(error));

/** The value that the inspector's handle stands for. */
async function valueOf({ objectId, value, unserializableValue }) {
  if (!objectId) return unserializableValue ? eval(unserializableValue) : value;
  const functionDeclaration = "function () { 'use strict'; globalThis.__value = this }";
  await session.post("Runtime.callFunctionOn", { objectId, functionDeclaration });
  await session.post("Runtime.releaseObject", { objectId });
  return globalThis.__value;
}

function describeError(error) {
  const isError = types.isNativeError(error);
  const [name, value] = isError ? [error.name, error.message] : ["Error", inspect(error)];
  return { type: "error", name, value, traceback: isError ? error.stack : "" };
}

async function evaluate(code) {
  const options = { expression: replaceImports(code), replMode: true, awaitPromise: true };
  const { result, exceptionDetails } = await session.post("Runtime.evaluate", options);
  const value = await valueOf(exceptionDetails?.exception ?? result);
  if (exceptionDetails) return [describeError(value)];
  const text = typeof value === "string" ? value : inspect(value);
  return value === undefined ? [] : [{ type: "result", is_main_result: true, text }];
}

async function answer({ code, sandbox_env, cell_env }) {
  Object.assign(process.env, sandbox_env);
  const before = Object.keys(cell_env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, cell_env);
  const events = await evaluate(code).catch((error) => [describeError(error)]);
  for (const [name, value] of before) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  // All output comes before the answer.
  for (const stream of [process.stdout, process.stderr]) {
    await new Promise((done) => stream.write("", done));
  }
  writeFileSync(answers, `${JSON.stringify(events)}\n`);
}

(async () => {
  let unread = "";
  for await (const text of new Socket({ fd: requests, writable: false }).setEncoding("utf8")) {
    const whole = (unread + text).split("\0");
    unread = whole.pop();
    for (const request of whole) await answer(JSON.parse(request));
  }
})();
