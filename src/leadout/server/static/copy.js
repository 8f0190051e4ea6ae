// Buttons that copy a text.

import { byId, element } from "./dom.js";

const SHOWN_MILLISECONDS = 1500;

/** The style sheet writes its label, which is thus no part of a selection. */
export function copyButton(name, read) {
  const button = element("button", { className: "copy quiet", ariaLabel: name });
  let timer;
  button.addEventListener("click", async () => {
    const outcome = (await copy(read())) ? "Copied" : "Could not copy";
    button.dataset.outcome = byId("announcer").textContent = outcome;
    clearTimeout(timer);
    timer = setTimeout(() => delete button.dataset.outcome, SHOWN_MILLISECONDS);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that another machine serves over plain HTTP has no such clipboard.
    return copyBySelecting(text);
  }
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  // A phone shows no keyboard for a field that is read-only.
  const field = element("textarea", { className: "unseen", readOnly: true, value: text });
  document.body.append(field);
  field.focus({ preventScroll: true });
  field.setSelectionRange(0, text.length);
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return copied;
}
