// Sends requests to the sidecar. The admin token is kept only here, until the page closes or the sidecar rejects it.

const OVERVIEW_TIMEOUT = 3000;
const GUARDED_TIMEOUT = 10e3;
const DOWNLOAD_TIMEOUT = 120e3;

let token = "";
let tokensGiven = 0;

export const hasToken = () => token !== "";

/** Returns a number that changes with the token, so that a refused request can wait for another token. */
export const tokenVersion = () => tokensGiven;

export class Refusal extends Error {
  /** `done` means that the change took effect on this replica, but has yet to reach the fleet or the disk. */
  constructor(status, { error, done = false }) {
    super(error);
    this.status = status;
    this.done = done;
  }
}

/** Sends a request with the token that was just typed, or else with the kept one, and returns a successful response. */
async function request(method, path, { query = {}, body, typed = "", timeout }) {
  const offered = typed || token;
  const search = new URLSearchParams(query).toString();
  const response = await fetch(`internal/${path}${search && `?${search}`}`, {
    method,
    headers: { ...(offered && { Authorization: `Bearer ${offered}` }), ...(body && { "Content-Type": "application/json" }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(timeout),
  });
  // A mistyped token doesn't replace a good one, and a token whose role is too low (403) is still a good one.
  if (response.status === 401) {
    if (token === offered) token = "";
  } else if (typed) {
    token = typed;
    tokensGiven += 1;
  }
  if (!response.ok) throw new Refusal(response.status, await response.json());
  return response;
}

/** Reads something that needs no token. A kept token goes along, because it reveals the tenants' ids. */
export const get = async (path, query) => (await request("GET", path, { query, timeout: OVERVIEW_TIMEOUT })).json();

/** Sends a request that may need a token. `options` can have a `query`, a JSON `body` and a token that was `typed`. */
export const guarded = async (method, path, options) => (await request(method, path, { ...options, timeout: GUARDED_TIMEOUT })).json();

/** Saves a response as a file. A plain link would not do, since it can't carry the token. */
export async function download(path, query, fileName) {
  const response = await request("GET", path, { query, timeout: DOWNLOAD_TIMEOUT });
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  // Some browsers read the file only after the user has chosen a folder for it.
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_TIMEOUT);
}
