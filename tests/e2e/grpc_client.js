// Usage: SNIPPET ADDRESS OPTIONS. Runs grpc-js, set up by the snippet, on the commands of grpc_clients.py.
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";
import { Client, Metadata, status } from "@grpc/grpc-js";

const [file, address, channelOptions] = process.argv.slice(2);
const { connect, fate } = await import(pathToFileURL(file));
const client = connect(Client, address, JSON.parse(channelOptions));

const METHODS = {
  unary_unary: "makeUnaryRequest",
  unary_stream: "makeServerStreamRequest",
  stream_unary: "makeClientStreamRequest",
  stream_stream: "makeBidiStreamRequest",
};

const report = (event) => console.log(JSON.stringify(event));
const asText = (metadata) =>
  Object.fromEntries(Object.entries(metadata.getMap()).map(([name, value]) => [name, value.toString("hex")]));

function start({ path, kind, metadata, seconds, message }) {
  const sent = new Metadata();
  for (const [name, value] of Object.entries(metadata)) {
    sent.set(name, name.endsWith("-bin") ? Buffer.from(value, "hex") : value);
  }
  const { promise: outcome, settle } = pending();
  const onAnswer = (error, message) => {
    if (!error) report({ message });
    settle(error);
  };
  const call = client[METHODS[kind]](
    path,
    (text) => Buffer.from(text),
    (bytes) => bytes.toString(),
    ...(kind.startsWith("unary") ? [message] : []),
    sent,
    { deadline: Date.now() + seconds * 1000 },
    ...(kind.endsWith("unary") ? [onAnswer] : []),
  );
  let headers = {};
  call.on("metadata", (received) => (headers = asText(received)));
  call.on("data", (message) => report({ message }));
  call.on("end", settle).on("error", settle);
  call.on("status", async ({ code, details, metadata }) => {
    const error = await outcome;
    report({ code: status[code], details, headers, trailers: asText(metadata), fate: error ? fate(error) : null });
  });
  return call;
}

function pending() {
  let settle;
  return { promise: new Promise((resolve) => (settle = resolve)), settle };
}

let call;
for await (const line of createInterface({ input: process.stdin })) {
  const [command, argument] = JSON.parse(line);
  if (command === "start") call = start(argument);
  else if (command === "send") call.write(argument);
  else if (command === "end") call.end();
  else call.cancel();
}
client.close();
