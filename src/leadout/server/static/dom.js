// Strings only ever become text nodes here, so nothing that a model writes can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function notice(text, kind = "") {
  return element("p", { className: `notice ${kind}` }, text);
}

/** Gives a notice a button that removes it. */
export function dismissible(node, dismissed) {
  const button = element("button", { className: "dismiss", ariaLabel: "Dismiss" });
  button.addEventListener("click", () => {
    node.remove();
    dismissed();
  });
  node.prepend(button);
  return node;
}

/** Writing the same text again would end a selection, and make a screen reader repeat it. */
export function write(id, value) {
  const text = String(value ?? "–");
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
