// Asks the server, with the token that the page's own address carries.

const token = new URLSearchParams(location.search).get("token");
const PATIENCE_MS = 15000;

// The controller or the server is not there. Any other error is a refusal.
export class Away extends Error {}

// A table may take long, and its user decides when to give up.
export async function ask(path, signal, method = "GET") {
  const patience = path.startsWith("table") ? [] : [AbortSignal.timeout(PATIENCE_MS)];
  const signals = [...patience, ...(signal ? [signal] : [])];
  const headers = { Authorization: `Bearer ${token}` };
  let response, body;
  try {
    response = await fetch(`api/${path}`, { method, headers, signal: AbortSignal.any(signals) });
    body = await response.text();
  } catch {
    throw new Away("`sexton web` does not answer.");
  }
  signal?.throwIfAborted();
  if (response.ok) return JSON.parse(body);
  if (response.status === 503) throw new Away(`Controller stopped: ${JSON.parse(body).error}.`);
  throw response.status === 400 ? new Error(JSON.parse(body).error) : new Away(body);
}

// For a link, which can send no header. The path must have a query.
export const download = (path) => `api/${path}&token=${encodeURIComponent(token)}`;

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
