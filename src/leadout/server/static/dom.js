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

export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
