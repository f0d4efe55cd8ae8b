// Builds and updates elements. Strings only ever become text nodes or attribute values.

const SVG = new Set(["svg", "path"]);

/** `h("p.note.wide", {title}, "text", child)`. Absent attributes and children are skipped. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) set(element, name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Makes `parent`'s children like `wanted` in place, so that focus, selection and tooltips survive. */
export function patch(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((next, i) => {
    const node = present[i];
    if (!node) parent.append(next);
    else if (node.isEqualNode(next)) return;
    else if (node.nodeName !== next.nodeName || node.nodeType === Node.TEXT_NODE) node.replaceWith(next);
    else {
      for (const name of node.getAttributeNames()) if (!next.hasAttribute(name)) node.removeAttribute(name);
      for (const { name, value } of next.attributes) if (node.getAttribute(name) !== value) set(node, name, value);
      patch(node, [...next.childNodes]);
    }
  });
  for (const extra of present.slice(wanted.length)) extra.remove();
}

function set(element, name, value) {
  if (name === "style") element.style.cssText = value; // the page's policy refuses it as an attribute
  else element.setAttribute(name, value);
}
