// The server's warnings, less those that the reader has dismissed.

import { byId, dismissible, element, notice } from "./dom.js";
import { tabItem } from "./storage.js";

export class Warnings {
  #stored = tabItem("dismissed");
  // Each warning is known by its JSON, which has no line break.
  #dismissed = new Set(this.#stored.read().split("\n"));
  #shown = null;

  show(drafterWarning, loopEvents) {
    const warnings = drafterWarning ? [{ text: drafterWarning }, ...loopEvents] : loopEvents;
    const keys = warnings.map((warning) => JSON.stringify(warning));
    // Building them again would make a screen reader say them again.
    if (keys.join() === this.#shown) return;
    this.#shown = keys.join();
    // A warning that went away is news when it comes back.
    this.#dismissed = new Set(keys.filter((key) => this.#dismissed.has(key)));
    const notices = warnings.map((warning, index) => this.#notice(warning, keys[index]));
    byId("warnings").replaceChildren(...notices.filter((_, at) => !this.#dismissed.has(keys[at])));
    this.#changed();
  }

  #notice({ text, time }, key) {
    const node = notice(text, time ? "" : "error");
    if (time) node.append(element("time", {}, new Date(1000 * time).toLocaleString()));
    return dismissible(node, () => {
      this.#dismissed.add(key);
      this.#changed();
      byId("figures").focus();
    });
  }

  #changed() {
    const any = byId("warnings").hasChildNodes();
    byId("warnings-section").hidden = !any;
    byId("show-figures").classList.toggle("warned", any);
    this.#stored.write([...this.#dismissed].join("\n"));
  }
}
