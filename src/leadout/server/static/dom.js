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

/** A button that works once. If `act` fails, it says why, and can be pressed again. */
export function actionButton(label, act) {
  const button = element("button", { className: "quiet" }, label);
  const failure = notice("", "error");
  button.addEventListener("click", async () => {
    button.disabled = true;
    failure.remove();
    try {
      await act();
    } catch (error) {
      button.disabled = false;
      failure.textContent = byId("announcer").textContent = error.message;
      button.parentNode.append(failure);
    }
  });
  return button;
}

/**
 * Makes `nodes`, the last children of `parent`, equal to `wanted`, and gives those that then stand.
 * A node that stays keeps the reader's selection and how far it is scrolled.
 */
export function update(parent, nodes, wanted) {
  for (const node of nodes.slice(wanted.length)) node.remove();
  return wanted.map((fresh, index) => {
    const node = nodes[index];
    if (!node) return parent.appendChild(fresh);
    if (node.nodeName !== fresh.nodeName || node.className !== fresh.className) {
      node.replaceWith(fresh);
      return fresh;
    }
    // A button has a state of its own.
    if (node.nodeName !== "BUTTON" && !node.isEqualNode(fresh)) updateNode(node, fresh);
    return node;
  });
}

function updateNode(node, fresh) {
  if (node instanceof Text) {
    const [old, text] = [node.data, fresh.data];
    let same = 0;
    while (same < old.length && old[same] === text[same]) same += 1;
    node.replaceData(same, old.length - same, text.slice(same));
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) node.setAttribute(name, value);
  update(node, [...node.childNodes], [...fresh.childNodes]);
}

/** Writing the same text again would end a selection, and make a screen reader repeat it. */
export function write(id, value) {
  const text = String(value ?? "–");
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export const counted = (tokens) => `${tokens.toLocaleString("en")} token${tokens === 1 ? "" : "s"}`;
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
