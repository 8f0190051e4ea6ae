// Requests to the server. Addresses are relative, so the page also works behind a proxy's prefix.

import { tabItem } from "./storage.js";

const PATIENCE_MILLISECONDS = 10_000;
// A request may get there by itself while the click is on its way.
const ALREADY_SO = ["request_not_found", "not_reasoning"];

/** `randomUUID` exists only in a secure context. */
export function newRequestId() {
  const bytes = [...crypto.getRandomValues(new Uint8Array(6))];
  return `page-${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

export class KeyNeeded extends Error {}

export class Api {
  #storedKey = tabItem("key");
  key = this.#storedKey.read();

  setKey(key) {
    this.key = key;
    this.#storedKey.write(key);
  }

  status() {
    return this.#get("page/status");
  }

  async requests() {
    return (await this.#get("requests")).requests;
  }

  answerNow(id, key) {
    return this.#steer("POST", `requests/${encodeURIComponent(id)}/answer`, key);
  }

  end(id, key) {
    return this.#steer("DELETE", `requests/${encodeURIComponent(id)}`, key);
  }

  /** Yields the chunks of a chat completion. */
  async *chat(id, body, signal) {
    // With the usage in every chunk, a reply that is stopped has it too.
    const usage = { include_usage: true, continuous_usage_stats: true };
    const response = await this.#fetch("v1/chat/completions", {
      method: "POST",
      headers: { "x-request-id": id },
      body: JSON.stringify({ ...body, stream: true, stream_options: usage, return_rounds: true }),
      signal,
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const cut = (error) => {
      throw signal.aborted ? error : new Error("The connection ended before the reply did.");
    };
    let unread = "";
    for (;;) {
      const { value, done } = await reader.read().catch(cut);
      if (done) cut();
      const lines = (unread + value).split("\n");
      unread = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new Error(chunk.error.message);
        yield chunk;
      }
    }
  }

  async #get(path) {
    return (await this.#fetch(path, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) })).json();
  }

  async #steer(method, path, key) {
    const query = key ? `?${new URLSearchParams({ key })}` : "";
    const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
    await this.#fetch(path + query, { method, signal }).catch((error) => {
      if (!ALREADY_SO.includes(error.cause)) throw error;
    });
  }

  async #fetch(path, options) {
    // A header holds bytes, and the server compares them with its key's UTF-8.
    const key = String.fromCharCode(...new TextEncoder().encode(this.key));
    const headers = { "content-type": "application/json", ...options.headers };
    if (key) headers.authorization = `Bearer ${key}`;
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server does not answer.");
    });
    if (response.ok) return response;
    if (response.status === 401) throw new KeyNeeded("The server needs an API key.");
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
    throw new Error(message, { cause: body?.error?.code });
  }
}
