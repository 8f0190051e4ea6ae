// The message box and its button. Text leaves the box for good only once it has a reply.

import { byId } from "./dom.js";
import { tabItem } from "./storage.js";

// A keyboard on the screen has no Shift+Enter, so there Enter adds a line and the button sends.
const TOUCH_ONLY = "(hover: none) and (pointer: coarse)";

export class Composer {
  #input = byId("message");
  #draft = tabItem("draft");
  #unanswered = "";
  #replying = false;

  constructor({ send, stop }) {
    const submit = () => {
      if (this.#replying || !this.#input.value.trim()) return;
      this.#unanswered = this.#input.value;
      this.#input.value = "";
      this.#changed();
      send(this.#unanswered);
    };
    byId("send").addEventListener("click", ({ detail: clicks }) => {
      // The first click of a double click has given the button its opposite meaning.
      if (clicks > 1) this.focus();
      else if (this.#replying) stop();
      else submit();
    });
    this.#input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      if (matchMedia(TOUCH_ONLY).matches && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      submit();
    });
    this.#input.addEventListener("input", () => this.#changed());
    this.#input.value = this.#draft.read();
    this.#changed();
  }

  set replying(replying) {
    this.#replying = replying;
    byId("send").textContent = replying ? "Stop" : "Send";
  }

  get isBeingTypedIn() {
    return document.activeElement === this.#input && this.#input.value !== "";
  }

  focus() {
    this.#input.focus();
  }

  forgetUnanswered() {
    this.#unanswered = "";
    this.#changed();
  }

  /** Puts the message that was sent before whatever has been typed since. */
  restoreUnanswered() {
    const input = this.#input;
    const { selectionStart: start, selectionEnd: end } = input;
    const added = this.#allText.length - input.value.length;
    input.value = this.#allText;
    input.setSelectionRange(start + added, end + added);
    this.forgetUnanswered();
  }

  get #allText() {
    return [this.#unanswered, this.#input.value].filter(Boolean).join("\n\n");
  }

  #changed() {
    byId("sizer").dataset.text = this.#input.value;
    this.#draft.write(this.#allText);
  }
}
