// One reply: what has arrived of it, and how that is shown.

import { copyButton } from "./copy.js";
import { actionButton, counted, element, notice } from "./dom.js";
import { Markdown } from "./markdown.js";
import { read } from "./requests.js";
import { callTitle } from "./results.js";

// Rounds that were held up on their way arrive together, which says nothing of the model's speed.
const BUNCH_MILLISECONDS = 50;
const SHORTEST_TIMED_MILLISECONDS = 250;

const UNLISTED = "Waiting for the server…";
const QUEUED = "Waiting for other requests to make room…";
const RESTORING = "Restoring the conversation from disk…";

const FINDINGS = {
  cycle: "repeated itself word for word",
  repetition: "repeated a few sentences",
  rumination: "kept starting over",
  budget: "reached its budget",
  answer_reserve: "reached the tokens that are kept for the answer",
  answer_now: "was asked to give way to the answer",
  repeated_call: "has the same call and result again and again",
};
const ACTIONS = {
  reported: ".",
  closed: ", so the loop guard closed it.",
  stopped: ", so the loop guard stopped it.",
  nudged: ", so the model was told.",
};

export function userTurn(text) {
  const node = element("article", { className: "user", ariaLabel: "You" }, text);
  // Code needs its columns.
  node.classList.toggle("code", /^(?: {2}|\t|```)/m.test(text));
  return { message: { role: "user", content: text }, node };
}

/** A text that grows, and knows the origin of each character. */
class TracedText {
  text = "";
  // Runs of one origin, each with the offset at which it ends.
  #runs = [];

  add(text, origin) {
    this.text += text;
    if (this.#runs.at(-1)?.origin !== origin) this.#runs.push({ origin });
    this.#runs.at(-1).end = this.text.length;
  }

  /** The nodes for a piece of the text that starts at offset `at`. */
  paint(text, at) {
    const nodes = new DocumentFragment();
    let done = 0;
    for (let index = this.#runAt(at); done < text.length; index += 1) {
      const { origin, end } = this.#runs[index];
      nodes.append(element("span", { className: origin }, text.slice(done, end - at)));
      done = end - at;
    }
    return nodes;
  }

  #runAt(offset) {
    let [low, high] = [0, this.#runs.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#runs[middle].end > offset) high = middle;
      else low = middle + 1;
    }
    return low;
  }
}

/** Text that is folded away under a summary. */
class Fold extends TracedText {
  summary = element("summary");
  #body;
  #shown = 0;

  constructor(className, tag) {
    super();
    this.#body = element(tag);
    this.node = element("details", { className }, this.summary, this.#body);
  }

  show() {
    this.#body.append(this.paint(this.text.slice(this.#shown), this.#shown));
    this.#shown = this.text.length;
  }
}

export class Reply {
  // Each has `drafted`, `accepted`, `source`, `tokens` and `time`.
  rounds = [];
  askedAt = performance.now();
  finishReason = null;
  #events = [];
  #reasoning = new Fold("reasoning", "div");
  // The server's counts, which include tokens that have no text of their own.
  #usage = null;
  #content = new TracedText();
  #markdown = new Markdown((text, at) => this.#content.paint(text, at));
  #calls = [];
  #footer = element("footer", {}, UNLISTED);
  #progress = element("progress", { ariaLabel: "Prompt read", hidden: true });
  #answerNow;
  #lastLine = element("div", { className: "last-line" }, this.#footer, this.#progress);
  node = element("article", { className: "reply", ariaLabel: "Reply", ariaBusy: "true" });

  constructor(id, answerNow) {
    this.id = id;
    this.#answerNow = actionButton("Answer now", answerNow);
    this.#reasoning.node.hidden = this.#answerNow.hidden = true;
    // The figures change their width, and would move a button behind them.
    this.#lastLine.prepend(this.#answerNow);
    this.node.append(this.#reasoning.node, this.#markdown.node, this.#lastLine);
  }

  /** `request` is this reply in the server's list, if it is there. */
  showPlace(request) {
    const phase = request?.phase;
    if (this.rounds.length) {
      this.#writeFooter(phase === "waiting" && "paused for other requests");
      return;
    }
    this.#progress.hidden = !request || phase === "waiting" || phase === "restoring";
    if (this.#progress.hidden) {
      this.#footer.textContent = { waiting: QUEUED, restoring: RESTORING }[phase] ?? UNLISTED;
    } else {
      this.#footer.textContent = `Reading the prompt · ${read(request)}`;
      this.#progress.value = request.computed_tokens / request.prompt_tokens;
    }
  }

  take(chunk) {
    this.#events.push(...(chunk.loop_guard ?? []));
    this.#usage = chunk.usage;
    if (!chunk.choices.length) return;
    const [{ delta, rounds = [], finish_reason: reason }] = chunk.choices;
    this.finishReason = reason;
    for (const { drafted, tokens } of rounds) {
      const drafts = tokens.filter(({ origin }) => ["dflash", "mtp", "ngram"].includes(origin));
      this.rounds.push({
        drafted,
        accepted: drafts.length,
        source: drafts[0]?.origin ?? "target",
        tokens: tokens.length,
        time: performance.now(),
      });
      for (const { origin, reasoning, content } of tokens) {
        if (reasoning) this.#reasoning.add(reasoning, origin);
        if (content) this.#content.add(content, origin);
      }
    }
    this.#takeCalls(delta.tool_calls ?? [], rounds.flatMap(({ tokens }) => tokens));
  }

  /** Only the delta says which call a piece belongs to, and only the tokens where it came from. */
  #takeCalls(deltas, tokens) {
    const pieces = tokens.filter((token) => token.arguments).map((token) => ({ ...token }));
    for (const { index, id, function: { name, arguments: text = "" } } of deltas) {
      if (id) {
        const fold = new Fold("call", "pre");
        this.#lastLine.before(fold.node);
        this.#calls[index] = { id, name, fold };
      }
      for (let left = text.length; left > 0; ) {
        const part = pieces[0].arguments.slice(0, left);
        this.#calls[index].fold.add(part, pieces[0].origin);
        pieces[0].arguments = pieces[0].arguments.slice(part.length);
        if (!pieces[0].arguments) pieces.shift();
        left -= part.length;
      }
    }
  }

  get tokens() {
    return tokensOf(this.rounds);
  }

  /** Tokens a second since a time, if that can be told. The first took the prompt's time. */
  speed(since = 0) {
    if (!this.rounds.length) return null;
    const from = Math.max(since, this.rounds[0].time + BUNCH_MILLISECONDS);
    const start = this.rounds.findLastIndex((round) => round.time <= from);
    const milliseconds = this.rounds.at(-1).time - this.rounds[start].time;
    if (milliseconds < SHORTEST_TIMED_MILLISECONDS) return null;
    return (1000 * tokensOf(this.rounds.slice(start + 1))) / milliseconds;
  }

  /** As the next request replays it. Without its reasoning, a model tends to stop thinking. */
  get message() {
    return {
      role: "assistant",
      content: this.#content.text,
      reasoning: this.#reasoning.text,
      tool_calls: this.#calls.map(({ id, name, fold }) => ({
        id,
        type: "function",
        function: { name, arguments: fold.text },
      })),
    };
  }

  show() {
    this.#reasoning.node.hidden = !this.#reasoning.text.trim();
    const thought = this.#usage?.completion_tokens_details.reasoning_tokens ?? 0;
    this.#reasoning.summary.textContent = `Reasoning · ${counted(thought)}`;
    this.#reasoning.show();
    this.#markdown.show(this.#content.text);
    this.#calls.forEach(({ name, fold }, index) => {
      fold.summary.replaceChildren(callTitle(`Call ${index + 1}`, name, fold.text));
      fold.show();
    });
    const isAnswering = this.#content.text !== "" || this.#calls.length > 0;
    this.#answerNow.hidden = this.#reasoning.node.hidden || isAnswering;
    if (this.rounds.length) this.#writeFooter();
  }

  #writeFooter(...remarks) {
    const speed = this.speed();
    const figures = [counted(this.tokens), speed && `${speed.toFixed(1)} tok/s`, ...remarks];
    this.#footer.textContent = figures.filter(Boolean).join(" · ");
    this.#progress.hidden = true;
  }

  /** `context` is the server's, in tokens, or null if it has not yet said. */
  end(context) {
    this.show();
    for (const { cause, where, action } of this.#events) {
      this.#lastLine.before(notice(`The ${where} ${FINDINGS[cause]}${ACTIONS[action]}`));
    }
    const guardStopped = this.#events.some(({ action }) => action === "stopped");
    this.#writeFooter(
      this.finishReason === "length" && !guardStopped && this.#limit(context),
      !this.finishReason && "unfinished",
    );
    this.#lastLine.replaceChildren(this.#footer);
    const text = this.#content.text;
    if (text.trim()) this.#lastLine.prepend(copyButton("Copy reply", () => text));
    this.node.ariaBusy = "false";
  }

  #limit(context) {
    if (context === null) return "reached a limit";
    return this.#usage.total_tokens >= context ? "filled the context" : "reached the output limit";
  }

  attach(node) {
    this.#lastLine.before(node);
  }
}

const tokensOf = (rounds) => rounds.reduce((sum, round) => sum + round.tokens, 0);
