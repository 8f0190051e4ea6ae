// The page runs no tools, so its user writes their results.

import { element } from "./dom.js";

const MOST_TITLE_CHARACTERS = 200;

export class ResultsForm {
  node = element("form", { className: "results" });
  #entries;

  /** `calls` are as a chat completion has them. */
  constructor(calls, send) {
    this.#entries = calls.map(({ id, function: call }, index) => ({
      id,
      title: () => callTitle(`Result ${index + 1}`, call.name, call.arguments),
      field: element("textarea", { rows: 1 }),
    }));
    this.node.append(
      ...this.#entries.map(({ title, field }) => element("label", {}, title(), field)),
      element("button", {}, "Send results"),
    );
    this.node.addEventListener("submit", (event) => {
      event.preventDefault();
      send();
    });
  }

  get isBlank() {
    return this.#entries.every(({ field }) => !field.value);
  }

  /** Each result's message, and the node that shows it. */
  get turns() {
    return this.#entries.map(({ id, title, field: { value: content } }) => ({
      message: { role: "tool", tool_call_id: id, content },
      node: element("details", {}, element("summary", {}, title()), element("pre", {}, content)),
    }));
  }

  focus() {
    this.#entries[0].field.focus();
  }
}

/** One line that tells a call from the others of its reply. */
export function callTitle(label, name, argumentsText) {
  const call = element("code", {}, name, " ", argumentsText.slice(0, MOST_TITLE_CHARACTERS));
  return element("span", { className: "call-title" }, `${label} · `, call);
}
