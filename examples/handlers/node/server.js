// This module takes breakerd's requests. In your service, one route of your web framework does the same.
import { createHash, timingSafeEqual } from "node:crypto";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

import { reconcile } from "./reconcile.js";

// Hashes are compared, because timingSafeEqual needs equal lengths.
const hash = (text) => createHash("sha256").update(text).digest();

// `searches` has a search for each route that makes payments.
export function serve(searches) {
  if (!process.env.RECONCILE_TOKEN) throw new Error("RECONCILE_TOKEN is not set");
  const authorization = hash(`Bearer ${process.env.RECONCILE_TOKEN}`);
  const byRoute = new Map(Object.entries(searches));

  const server = createServer(async (request, response) => {
    const respond = (status, answer) => {
      response.writeHead(status, { "Content-Type": "application/json" }).end(JSON.stringify(answer));
    };
    if (!timingSafeEqual(hash(request.headers.authorization ?? ""), authorization)) return respond(401, {});
    try {
      respond(200, await reconcile(await json(request), byRoute));
    } catch (error) {
      // A 200 would tell breakerd that a resolution has been applied.
      console.error("could not reconcile:", error);
      respond(500, {});
    }
  });
  server.listen(Number(process.env.PORT ?? 8083), "127.0.0.1", () => {
    console.log(`listening on http://127.0.0.1:${server.address().port}`);
  });
}
