// The conversation, and the wiring of the page's controls.

import { Api, KeyNeeded, newRequestId } from "./api.js";
import { Composer } from "./composer.js";
import { byId, dismissible, notice, write } from "./dom.js";
import { Figures } from "./figures.js";
import { Requests } from "./requests.js";
import { ResultsForm } from "./results.js";
import { Scroller } from "./scroller.js";
import { Settings } from "./settings.js";
import { Reply, userTurn } from "./turn.js";

const POLL_MILLISECONDS = 1000;
// A new request is in the server's list by then.
const FIRST_LOOK_MILLISECONDS = 200;
// The engine may share this machine's cores, so the page is not redrawn for every round.
const REDRAW_MILLISECONDS = 60;

class Chat {
  #api = new Api();
  #composer = new Composer({ send: (text) => this.#say(text), stop: () => this.#abort.abort() });
  #figures = new Figures();
  #requests = new Requests(this.#api);
  #scroller = new Scroller();
  #settings = new Settings();
  #messages = [];
  // Set while a reply runs.
  #abort = null;
  #reply = null;
  // Set while the last reply's calls have no results.
  #results = null;
  #statusFailed = false;
  #context = null;

  constructor() {
    const listen = (id, type, act) => byId(id).addEventListener(type, act);
    listen("examples", "click", ({ target }) => {
      const example = target.closest("button");
      if (example && !this.#abort) this.#say(example.dataset.prompt);
    });
    listen("new-chat", "click", () => this.#clear());
    listen("show-figures", "click", () => showFigures(byId("show-figures").ariaPressed !== "true"));
    listen("unlock", "submit", ({ target }) => {
      this.#api.setKey(target.elements.key.value.trim());
      target.reset();
    });
    document.addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && !document.querySelector("dialog[open]")) this.#abort?.abort();
    });
  }

  async poll() {
    for (;;) {
      if (!document.hidden && !byId("unlock").open) await this.#refresh();
      await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
    }
  }

  async #refresh() {
    try {
      const [status, requests] = await Promise.all([this.#api.status(), this.#api.requests()]);
      this.#context = status.max_model_len;
      this.#figures.showStatus(status);
      this.#showRequests(requests);
      showTrouble("");
      if (this.#statusFailed) removeFailure();
      this.#statusFailed = false;
    } catch (error) {
      this.#statusFailed = true;
      this.#figures.showNoStatus();
      this.#showRequests([]);
      showTrouble(error instanceof KeyNeeded ? "" : error.message);
      if (error instanceof KeyNeeded) {
        byId("wrong-key").hidden = !this.#api.key;
        byId("unlock").showModal();
      }
    }
  }

  #showRequests(requests) {
    const reply = this.#reply;
    this.#requests.show(requests, reply?.id);
    const own = requests.find(({ id }) => id === reply?.id);
    if (reply) this.#scroller.across(() => reply.showPlace(own));
  }

  #say(text) {
    const typedResults = this.#results && !this.#results.isBlank ? this.#results.turns : [];
    this.#ask([...typedResults, userTurn(text)]);
  }

  /** Each turn has a message and a node. Those that get no token are taken back. */
  async #ask(turns) {
    const id = newRequestId();
    const [messages, reply] = [this.#messages, new Reply(id, () => this.#api.answerNow(id))];
    const [added, nodes] = [turns.map(({ message }) => message), turns.map(({ node }) => node)];
    removeFailure();
    byId("turns").append(...nodes, reply.node);
    if (this.#results) this.#results.node.hidden = true;
    this.#scroller.follow();
    this.#composer.focus();
    const failure = await this.#stream([...messages, ...added], reply);
    if (messages !== this.#messages) return; // a new chat has begun

    this.#scroller.across(() => {
      reply.end(this.#context);
      if (reply.rounds.length) {
        messages.push(...added, reply.message);
        this.#askForResults(reply);
      } else {
        for (const node of [...nodes, reply.node]) node.remove();
        if (this.#results) this.#results.node.hidden = false;
        this.#composer.restoreUnanswered();
      }
      if (failure) {
        byId("turns").append(dismissible(notice(failure, "error"), () => this.#composer.focus()));
      }
    });
    if (!this.#composer.isBeingTypedIn) this.#results?.focus();
    this.#figures.showReply(reply);
    byId("announcer").textContent = failure ?? reply.message.content;
    this.#refresh();
  }

  #askForResults(reply) {
    this.#results?.node.remove();
    this.#results = null;
    if (reply.finishReason !== "tool_calls") return;
    this.#results = new ResultsForm(reply.message.tool_calls, () => this.#ask(this.#results.turns));
    reply.attach(this.#results.node);
  }

  /** The message of what went wrong, if anything did. */
  async #stream(messages, reply) {
    const { signal } = (this.#abort = new AbortController());
    this.#reply = reply;
    this.#composer.replying = true;
    const firstLook = setTimeout(() => this.#refresh(), FIRST_LOOK_MILLISECONDS);
    let shownRounds = -1;
    const redraw = setInterval(() => {
      if (shownRounds === reply.rounds.length) return;
      shownRounds = reply.rounds.length;
      this.#scroller.across(() => reply.show());
      this.#figures.showReply(reply);
    }, REDRAW_MILLISECONDS);
    try {
      for await (const chunk of this.#api.chat(reply.id, this.#settings.body(messages), signal)) {
        const wasUnanswered = !reply.rounds.length;
        reply.take(chunk);
        if (wasUnanswered && reply.rounds.length) this.#composer.forgetUnanswered();
      }
      return null;
    } catch (error) {
      return signal.aborted ? null : error.message;
    } finally {
      clearInterval(redraw);
      clearTimeout(firstLook);
      this.#abort = this.#reply = null;
      this.#composer.replying = false;
    }
  }

  #clear() {
    this.#abort?.abort();
    this.#messages = [];
    this.#results = null;
    byId("turns").replaceChildren();
    this.#figures.showReply(null);
    showFigures(false);
    this.#composer.restoreUnanswered();
    this.#composer.focus();
  }
}

function removeFailure() {
  byId("turns").querySelector(":scope > .error")?.remove();
}

function showTrouble(message) {
  for (const id of ["trouble", "settings-trouble"]) {
    byId(id).hidden = !message;
    write(id, message);
  }
}

/** On a narrow screen the figures take the conversation's place. */
function showFigures(shown) {
  document.body.classList.toggle("figures-shown", shown);
  byId("show-figures").ariaPressed = String(shown);
}

new Chat().poll();
