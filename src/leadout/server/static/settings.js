// The settings, which outlast a reload, and the members of a chat completion that they give.

import { byId } from "./dom.js";
import { lastingItem } from "./storage.js";

export class Settings {
  #fields = byId("settings").querySelector("form").elements;
  #named = [...this.#fields].filter(({ name }) => name);

  constructor() {
    byId("open-settings").addEventListener("click", () => byId("settings").showModal());
    for (const field of this.#named) {
      const stored = lastingItem(`settings.${field.name}`);
      field.value = stored.read();
      field.addEventListener("input", () => {
        stored.write(field.value);
        this.#changed();
      });
    }
    const [colour, uncoloured] = [byId("colour"), lastingItem("settings.uncoloured")];
    colour.checked = !uncoloured.read();
    colour.addEventListener("change", () => {
      uncoloured.write(colour.checked ? "" : "yes");
      this.#changed();
    });
    this.#changed();
  }

  #changed() {
    const { tools } = this.#fields;
    tools.setCustomValidity(parsedTools(tools.value) ? "" : "Write a JSON list, or nothing.");
    // A system message from last week should not act unseen.
    byId("open-settings").classList.toggle("changed", this.#named.some(({ value }) => value));
    document.body.classList.toggle("coloured", byId("colour").checked);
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
