// Keeps the end of the conversation in view, unless its reader has scrolled up or selected text.

import { byId } from "./dom.js";

// The end moves while a reply runs, so a reader who scrolls down need only come this near.
const REJOIN_PIXELS = 60;
// Scroll positions have fractions, and heights do not.
const ROUNDING_PIXELS = 2;

export class Scroller {
  #view = byId("scroller");
  #following = true;
  #lastTop = 0;
  #lastSize = "";

  constructor() {
    this.#view.addEventListener("scroll", () => this.#noticeReader());
    document.addEventListener("selectionchange", () => {
      const { isCollapsed, anchorNode } = getSelection();
      if (!isCollapsed && this.#view.contains(anchorNode)) this.#following = false;
    });
    new ResizeObserver(() => this.#settle()).observe(this.#view);
  }

  /** Runs what changes the conversation's height. */
  across(change) {
    // A scroll's event comes only with the next frame.
    this.#noticeReader();
    change();
    this.#settle();
  }

  follow() {
    this.#following = true;
    this.#settle();
  }

  get #size() {
    return `${this.#view.clientWidth}x${this.#view.clientHeight}`;
  }

  #noticeReader() {
    // The browser also scrolls a view that is resized, hidden or shown.
    if (this.#size !== this.#lastSize) return;
    const { scrollTop: top, scrollHeight, clientHeight } = this.#view;
    const below = scrollHeight - top - clientHeight;
    if (top < this.#lastTop && below > ROUNDING_PIXELS) this.#following = false;
    if (top > this.#lastTop && below < REJOIN_PIXELS) this.#following = true;
    this.#lastTop = top;
  }

  #settle() {
    // The welcome is read from its top.
    if (this.#following && byId("turns").hasChildNodes()) {
      this.#view.scrollTop = this.#view.scrollHeight;
    }
    this.#lastTop = this.#view.scrollTop;
    this.#lastSize = this.#size;
  }
}
