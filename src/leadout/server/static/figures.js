// The panel of figures: the latest reply's, and the server's.

import { byId, element, percent, write } from "./dom.js";
import { Warnings } from "./warnings.js";

const ROUNDS_SHOWN = 48;
const LIVE_MILLISECONDS = 2000;
const MOST_POSITION_LABELS = 16;
const DEPTH_SCALE_STEP = 8;

export class Figures {
  #status = null;
  #reply = null;
  #warnings = new Warnings();

  showReply(reply) {
    this.#reply = reply;
    const rounds = reply?.rounds ?? [];
    const total = (name) => rounds.reduce((sum, round) => sum + round[name], 0);
    const since = reply?.node.ariaBusy === "true" ? performance.now() - LIVE_MILLISECONDS : 0;
    const wait = rounds.length && (rounds[0].time - reply.askedAt) / 1000;
    write("speed", reply?.speed(since)?.toFixed(1));
    write("first-token", wait ? `${wait.toFixed(2)} s` : null);
    write("per-round", rounds.length ? (total("tokens") / rounds.length).toFixed(2) : null);
    write("accepted", percent(total("accepted"), total("drafted")));
    if (this.#status) {
      this.#showDepths(rounds.slice(-ROUNDS_SHOWN));
      this.#showPositions(rounds);
    }
  }

  showStatus(status) {
    this.#status = status;
    write("model", `${status.model} · context ${status.max_model_len.toLocaleString("en")}`);
    write("cache-usage", `${percent(status.cache_usage, 1)} in use`);
    byId("cache-meter").style.width = `${100 * status.cache_usage}%`;
    const { prefix_disk_hit_tokens: fromDisk, prefix_queried_tokens: queried } = status;
    write("prefix-hits", percent(status.prefix_hit_tokens - (fromDisk ?? 0), queried));
    write("disk-hits", fromDisk === null ? "off" : percent(fromDisk, queried));
    byId("experts").hidden = !status.slow_tier;
    write("expert-hits", percent(status.expert_reads - status.expert_misses, status.expert_reads));
    write("slow-tier", status.slow_tier === "host" ? "host memory" : status.slow_tier);
    write("running", status.running);
    write("waiting", status.waiting);
    byId("no-speculation").hidden = status.max_draft_tokens > 0;
    for (const section of document.querySelectorAll(".speculation")) {
      section.hidden = !status.max_draft_tokens;
    }
    for (const source of ["dflash", "mtp", "ngram"]) {
      byId("legend").querySelector(`.${source}`).hidden = !status.drafters.includes(source);
    }
    byId("legend").querySelector(".guard").hidden = !document.querySelector("article .guard");
    this.#showMemory(Object.entries(status.memory_plan).filter(([, bytes]) => bytes));
    this.#warnings.show(status.drafter_warning, status.loop_events);
    this.showReply(this.#reply);
  }

  /** What the server was doing when it last answered may no longer be so. */
  showNoStatus() {
    for (const id of ["cache-usage", "prefix-hits", "disk-hits", "running", "waiting"]) {
      write(id, null);
    }
    byId("cache-meter").style.width = 0;
    this.showReply(this.#reply);
  }

  #showDepths(rounds) {
    const most = Math.max(1, ...rounds.map(({ drafted }) => drafted));
    const scale = DEPTH_SCALE_STEP * Math.ceil(most / DEPTH_SCALE_STEP);
    const deepest = Math.min(scale, this.#status.max_draft_tokens);
    write("deepest", deepest);
    const columns = rounds.map(({ drafted, accepted, source }) =>
      element(
        "div",
        { className: source, title: `${accepted} of ${drafted} accepted` },
        bar(drafted / deepest, "rejected"),
        bar(accepted / deepest),
      ),
    );
    byId("depths").replaceChildren(...columns);
    byId("depths").ariaLabel = `Latest depths: ${rounds.map(({ drafted }) => drafted).join(", ")}`;
  }

  #showPositions(rounds) {
    const { drafted_per_position: drafted, accepted_per_position: accepted } = this.#status;
    const every = drafted.length > MOST_POSITION_LABELS ? 5 : 1;
    const columns = drafted.map((everDrafted, at) => {
      const tried = rounds.filter((round) => round.drafted > at);
      const kept = tried.filter((round) => round.accepted > at);
      const copied = kept.filter(({ source }) => source === "ngram").length;
      const column = element(
        "div",
        { title: `Position ${at + 1}: ${kept.length} of ${tried.length}` },
        bar(kept.length / (tried.length || 1), "dflash", copied < kept.length),
        bar(copied / (tried.length || 1), "ngram"),
        element("span", {}, at && (at + 1) % every ? "" : at + 1),
      );
      if (everDrafted) {
        const mark = column.appendChild(element("i", { className: "mark" }));
        mark.style.bottom = `${(100 * accepted[at]) / everDrafted}%`;
      }
      return column;
    });
    byId("positions").replaceChildren(...columns);
    byId("positions").ariaLabel = columns.map(({ title }) => title).join(". ");
  }

  #showMemory(parts) {
    write("memory-total", size(parts.reduce((sum, [, bytes]) => sum + bytes, 0)));
    const shares = parts.map(([, bytes]) => {
      const share = element("i");
      share.style.flex = `${bytes} 0 2px`;
      return share;
    });
    byId("memory-meter").replaceChildren(...shares);
    byId("memory").replaceChildren(
      ...parts.map(([name, bytes]) =>
        element("div", {}, element("dt", {}, name), element("dd", {}, size(bytes))),
      ),
    );
  }
}

function bar(share, className = "", shown = true) {
  const node = element("i", { className, hidden: !shown });
  node.style.height = `${100 * share}%`;
  return node;
}

function size(bytes) {
  if (bytes < 2 ** 30) return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
  return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
}
