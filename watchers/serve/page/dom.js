// Making elements, and bringing the document into line with them. Text gets in only as text nodes and attributes.

/** `tag` may carry classes, as in "span.pill.bad". Children that are null, false or empty are left out. */
export function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  if (classes.length) made.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [attribute, value] of Object.entries(children.shift())) made.setAttribute(attribute, value);
  }
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

/**
 * Gives `parent` these children, and touches only what differs. So the focus, a selection and a scroll all stay.
 * A child takes the place of the one that has its `data-key` or id, or else of the next one with its tag.
 */
export function patch(parent, children) {
  const unused = new Map();
  for (const node of parent.childNodes) unused.get(identity(node))?.push(node) ?? unused.set(identity(node), [node]);
  const kept = children.filter(Boolean).map((wanted) => {
    const old = unused.get(identity(wanted))?.shift();
    if (old && !old.isEqualNode(wanted)) update(old, wanted);
    return old ?? wanted;
  });
  for (const nodes of unused.values()) for (const node of nodes) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    // Moving a node would end a selection in it, so the others move around that one.
    if (node === next || (node.parentNode === parent && node.contains(getSelection().anchorNode))) {
      next = node.nextSibling;
    } else {
      const focused = node.contains(document.activeElement) ? document.activeElement : null;
      parent.insertBefore(node, next);
      focused?.focus({ preventScroll: true });
    }
  }
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;

function update(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patch(old, [...wanted.childNodes]);
}
