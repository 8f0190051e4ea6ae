// The settings dialog, as the members of a chat completion.

import { byId } from "./dom.js";

export class Settings {
  #fields = byId("settings").querySelector("form").elements;

  constructor() {
    byId("open-settings").addEventListener("click", () => byId("settings").showModal());
    const { tools } = this.#fields;
    tools.addEventListener("input", () => {
      tools.setCustomValidity(parsedTools(tools.value) ? "" : "Write a JSON list, or nothing.");
    });
  }

  /** Throws if the dialog was left with tools that are not valid. */
  body(messages) {
    const { system, thinking, loop_guard: guard, tools } = this.#fields;
    const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    const body = { messages: [...opening, ...messages], tools: parsedTools(tools.value) };
    if (!body.tools) throw new Error("The tools in Settings are not a JSON list.");
    for (const name of ["temperature", "max_tokens", "thinking_token_budget"]) {
      if (this.#fields[name].value) body[name] = this.#fields[name].valueAsNumber;
    }
    if (thinking.value) body.chat_template_kwargs = { enable_thinking: thinking.value === "on" };
    if (guard.value) body.loop_guard = guard.value;
    return body;
  }
}

function parsedTools(text) {
  try {
    const tools = JSON.parse(text.trim() || "[]");
    return Array.isArray(tools) ? tools : null;
  } catch {
    return null;
  }
}
