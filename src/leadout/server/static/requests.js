// The requests that this key may see, with the buttons that steer them.

import { actionButton, byId, counted, element, write } from "./dom.js";

const PHASES = {
  waiting: "Waiting",
  restoring: "Restoring",
  prefill: "Reading",
  reasoning: "Reasoning",
  answer: "Answering",
};
// The name of everyone's key on a server without keys.
const NO_KEY = "anyone";

export class Requests {
  #api;
  #list = byId("requests");
  // They are changed in place, so that a button keeps the focus and a click that has begun.
  #rows = new Map();

  constructor(api) {
    this.#api = api;
  }

  /** `ownId` is that of this page's reply. */
  show(requests, ownId) {
    const gone = new Map(this.#rows);
    const seen = new Set();
    for (const request of requests) {
      // A client may use an id twice.
      let name = `${request.key} ${request.id}`;
      while (seen.has(name)) name += " ";
      seen.add(name);
      gone.delete(name);
      if (!this.#rows.has(name)) {
        this.#rows.set(name, new Row(this.#api, request, request.id === ownId));
        this.#list.append(this.#rows.get(name).node);
      }
      this.#rows.get(name).show(request);
    }
    // Another request's End must not slide under the pointer.
    const isPointedAt = matchMedia("(hover: hover)").matches && this.#list.matches(":hover");
    for (const [name, row] of gone) {
      if (isPointedAt) {
        row.showEnded();
      } else {
        row.node.remove();
        this.#rows.delete(name);
      }
    }
    write("request-count", requests.length || "");
  }
}

class Row {
  #phase = element("b");
  #age = element("span");
  #progress = element("p");
  #answer;
  #end;
  #last = null;

  constructor(api, request, isOwn) {
    const { id, key } = request;
    this.#answer = actionButton("Answer now", () => api.answerNow(id, key));
    this.#end = actionButton("End", () => api.end(id, key));
    const whose = [key !== NO_KEY && key, isOwn ? "this chat" : id].filter(Boolean).join(" · ");
    this.node = element(
      "li",
      { ariaLabel: `Request ${id}` },
      element("div", {}, this.#phase, this.#age, this.#answer, this.#end),
      this.#progress,
      element("p", { title: id }, whose),
    );
  }

  show(request) {
    const { phase, age_seconds: age, tokens_per_second: speed } = request;
    // The id has come back with a new request.
    if (!this.#last || age < this.#last.age_seconds) this.#disable(false);
    this.#last = request;
    this.#phase.textContent = PHASES[phase];
    this.#age.textContent = age < 120 ? `${Math.floor(age)} s` : `${Math.floor(age / 60)} min`;
    const done = request.completion_tokens ? counted(request.completion_tokens) : prompt(request);
    this.#progress.textContent = speed ? `${done} · ${speed.toFixed(1)} tok/s` : done;
    this.#answer.hidden = phase !== "reasoning";
  }

  showEnded() {
    this.#last = null;
    this.#phase.textContent = "Ended";
    this.#disable(true);
  }

  #disable(disabled) {
    this.#answer.disabled = this.#end.disabled = disabled;
  }
}

function prompt(request) {
  return request.phase === "prefill" ? read(request) : `${counted(request.prompt_tokens)} to read`;
}

/** How much of a request's prompt is done. */
export const read = ({ computed_tokens: done, prompt_tokens: all }) =>
  `${done.toLocaleString("en")} of ${counted(all)}`;
