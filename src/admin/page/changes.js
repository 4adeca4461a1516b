// Collects each route's recent changes of state from the event stream.

const SHOWN = 3;

/** This maps a route's name to its changes, newest first. */
export const changes = new Map();
let stream = null;
/** This is the number of the latest event that the stream has delivered. */
let received = 0;
/** The stream should have delivered the event with this number by the next poll. */
let expected = 0;
let sidecarStarted = null;

/**
 * Opens the event stream, or reopens it if it has fallen behind. Call this at each poll, because a dead connection
 * raises no error.
 */
export function listen({ started, latest_event: latest }) {
  if (started !== sidecarStarted) changes.clear();
  // A browser allows six connections to one address, and tabs in the background must not hold them all.
  if (started !== sidecarStarted || received < expected || document.hidden) stopListening();
  [sidecarStarted, expected] = [started, stream ? latest : 0];
  if (stream || document.hidden) return;
  received = 0;
  stream = new EventSource("internal/events");
  stream.onmessage = ({ data, lastEventId }) => {
    // Each new stream begins with the recent changes, so it replaces what was known.
    if (received === 0) changes.clear();
    received = Number(lastEventId.split("-").at(-1));
    const change = JSON.parse(data);
    changes.set(change.route, withChange(changes.get(change.route) ?? [], change));
  };
  stream.onerror = stopListening;
}

export function stopListening() {
  stream?.close();
  stream = null;
}

/** Returns `known` with `change` added. Repeated failed probes share one line, or they would push out all others. */
function withChange(known, change) {
  if (change.to === "half_open") return known;
  const [latest, ...earlier] = known;
  const isProbe = change.from === "half_open" && change.to === "open";
  if (isProbe && latest?.reason === change.reason) return [{ ...latest, time: change.time, times: latest.times + 1 }, ...earlier];
  return [{ ...change, times: 1, lacksStart: isProbe && !latest }, ...known].slice(0, SHOWN);
}
