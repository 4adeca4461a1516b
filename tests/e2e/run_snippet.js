// Usage: FILE PORT CALLS. Prints what the file's `charge` returns for each list of arguments in the JSON list CALLS.
import { Socket } from "node:net";
import { pathToFileURL } from "node:url";

const [file, port, calls] = process.argv.slice(2);

// Ends the process if it connects to anything but the sidecar. An SDK might catch an exception.
const connect = Socket.prototype.connect;
Socket.prototype.connect = function (...args) {
  const [to] = args.flat();
  if (to.host !== "127.0.0.1" || String(to.port) !== port) {
    console.error(`the SDK tried to bypass breakerd, for ${to.host}:${to.port}`);
    process.exit(1);
  }
  return connect.apply(this, args);
};

const { charge } = await import(pathToFileURL(file));
for (const call of JSON.parse(calls)) console.log(await charge(...call));
