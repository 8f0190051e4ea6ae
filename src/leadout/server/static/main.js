// The conversation, and the wiring of the page's controls.

import { Api, KeyNeeded } from "./api.js";
import { byId, element, notice } from "./dom.js";
import { Figures } from "./figures.js";
import { Settings } from "./settings.js";
import { Reply, userTurn } from "./turn.js";

const POLL_MILLISECONDS = 1000;
// The engine may share this machine's cores, so the page is not redrawn for every round.
const REDRAW_MILLISECONDS = 60;
// A reader who has scrolled further up than this is left there.
const FOLLOW_PIXELS = 60;

class Chat {
  #api = new Api();
  #figures = new Figures();
  #settings = new Settings();
  #messages = [];
  // Set while a reply runs.
  #abort = null;

  constructor() {
    const input = byId("message");
    const listen = (id, type, act) => byId(id).addEventListener(type, act);
    listen("composer", "submit", (event) => {
      event.preventDefault();
      if (this.#abort) this.#abort.abort();
      else this.#say(input.value);
    });
    listen("message", "keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#say(input.value);
    });
    listen("message", "input", () => setInput(input.value));
    listen("examples", "click", ({ target }) => this.#say(target.closest("button")?.dataset.prompt));
    listen("new-chat", "click", () => this.#clear());
    listen("colour", "change", showColours);
    listen("show-figures", "click", () => showFigures(byId("show-figures").ariaPressed !== "true"));
    listen("unlock", "submit", ({ target }) => {
      this.#api.setKey(target.elements.key.value.trim());
      target.reset();
    });
    document.addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && !document.querySelector("dialog[open]")) this.#abort?.abort();
    });
    showColours();
  }

  async poll() {
    for (;;) {
      if (!document.hidden && !byId("unlock").open) await this.#refresh();
      await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
    }
  }

  async #refresh() {
    try {
      this.#figures.showStatus(await this.#api.status());
      byId("trouble").hidden = true;
    } catch (error) {
      if (error instanceof KeyNeeded) {
        byId("wrong-key").hidden = !this.#api.key;
        byId("unlock").showModal();
      } else if (byId("trouble").hidden) {
        Object.assign(byId("trouble"), { hidden: false, textContent: error.message });
      }
    }
  }

  async #say(text) {
    if (this.#abort || !text?.trim()) return;
    setInput("");
    const kept = await this.#ask([{ role: "user", content: text }], [userTurn(text)]);
    if (!kept && !byId("message").value) setInput(text);
  }

  #answerCalls(results) {
    const nodes = results.map(({ content }) => {
      const fold = element("details", {}, element("summary", {}, "Result"));
      fold.append(element("pre", {}, content));
      return fold;
    });
    this.#ask(results, nodes);
  }

  /** Whether the turn was kept. One that got no token is taken back, to be sent again. */
  async #ask(added, nodes) {
    const [messages, reply, turns] = [this.#messages, new Reply(), byId("turns")];
    const form = turns.querySelector(".results");
    turns.querySelector(":scope > .error")?.remove();
    turns.append(...nodes, reply.node);
    if (form) form.hidden = true;
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    byId("message").focus();
    const failure = await this.#stream([...messages, ...added], reply);
    if (messages !== this.#messages) return true; // a new chat has begun

    const kept = reply.rounds.length > 0;
    following(() => {
      reply.end();
      if (kept) {
        form?.remove();
        messages.push(...added, reply.message);
      } else {
        for (const node of [...nodes, reply.node]) node.remove();
        if (form) form.hidden = false;
      }
      if (reply.finishReason === "tool_calls") reply.askForResults((r) => this.#answerCalls(r));
      if (failure) turns.append(notice(failure, "error"));
    });
    this.#figures.showReply(reply);
    byId("announcer").textContent = failure ?? reply.message.content;
    this.#refresh();
    return kept;
  }

  /** The message of what went wrong, if anything did. */
  async #stream(messages, reply) {
    const { signal } = (this.#abort = new AbortController());
    byId("send").textContent = "Stop";
    let shownRounds = -1;
    const redraw = setInterval(() => {
      if (shownRounds === reply.rounds.length) return;
      shownRounds = reply.rounds.length;
      following(() => reply.show());
      this.#figures.showReply(reply);
    }, REDRAW_MILLISECONDS);
    try {
      for await (const chunk of this.#api.chat(this.#settings.body(messages), signal)) {
        reply.take(chunk);
      }
      return null;
    } catch (error) {
      return signal.aborted ? null : error.message;
    } finally {
      clearInterval(redraw);
      this.#abort = null;
      byId("send").textContent = "Send";
    }
  }

  #clear() {
    this.#abort?.abort();
    this.#messages = [];
    byId("turns").replaceChildren();
    this.#figures.showReply(null);
    showFigures(false);
    byId("message").focus();
  }
}

function following(change) {
  const view = byId("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function setInput(text) {
  const input = byId("message");
  if (input.value !== text) input.value = text;
  input.style.height = "auto";
  if (text) input.style.height = `${input.scrollHeight}px`;
}

function showColours() {
  document.body.classList.toggle("coloured", byId("colour").checked);
}

/** On a narrow screen the figures take the conversation's place. */
function showFigures(shown) {
  document.body.classList.toggle("figures-shown", shown);
  byId("show-figures").ariaPressed = String(shown);
}

new Chat().poll();
