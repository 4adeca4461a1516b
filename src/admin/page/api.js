// Sends requests to the sidecar. The admin token is kept only here, until the page closes or the token is refused.

let token = "";

export const hasToken = () => token !== "";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(method, path, query, headers, timeout) {
  const search = new URLSearchParams(query).toString();
  const url = `internal/${path}${search && `?${search}`}`;
  const response = await fetch(url, { method, headers, cache: "no-store", signal: AbortSignal.timeout(timeout) });
  const json = await response.json();
  if (!response.ok) throw new Refusal(response.status, json.error);
  return json;
}

export const get = (path, query = {}) => request("GET", path, query, {}, 3000);

/** Sends a request with the token that was just typed, or else with the last token that wasn't refused. */
export async function guarded(method, path, query, typed = "") {
  const offered = (token = typed || token);
  try {
    return await request(method, path, query, offered ? { Authorization: `Bearer ${offered}` } : {}, 10e3);
  } catch (error) {
    if (error.status === 401 && token === offered) token = "";
    throw error;
  }
}
