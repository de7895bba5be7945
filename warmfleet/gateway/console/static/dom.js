// Builds the page's elements. A string always becomes a text node, so no name can become markup.

export const byId = (id) => document.getElementById(id);

/** Returns a new element. Children that are null or false are left out. */
export function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

/** Replaces the content of the element with that id. */
export function fill(id, ...children) {
  byId(id).replaceChildren(...children.flat().filter(Boolean));
}

/** Returns a name that a user chose. It is cut to fit, and cannot reorder the text around it. */
export function name(text, className = "") {
  const element = el("bdi", `name ${className}`, text);
  element.title = text;
  return element;
}

export const tenantName = (tenant) => (tenant ? name(tenant) : el("span", "faint", "no key"));

/** Returns the nodes for one of our own sentences, in which `backticks` mark code. */
export function sentence(text) {
  return text.split("`").map((part, index) => (index % 2 ? el("code", "", part) : part));
}

export const empty = (text) => el("p", "empty", sentence(text));

export const state = (text, tone) => el("span", tone, el("span", "dot"), text);

/** Returns a bar. Each part has a `share` of its width, and a CSS variable's name as its `color`. */
export function bar(parts, label) {
  const pieces = parts.map(({ share, color, title }) => {
    const piece = el("span");
    piece.style.width = `${share * 100}%`;
    if (color) piece.style.background = `var(--${color})`;
    if (title) piece.title = title;
    return piece;
  });
  const element = el("div", "bar", pieces);
  if (label) {
    element.role = "img";
    element.ariaLabel = label;
  }
  return element;
}

export function swatch(color) {
  const element = el("span", "swatch");
  element.style.background = `var(--${color})`;
  return element;
}

export function legend(items) {
  const entry = ({ color, label, value }) =>
    el("li", "", swatch(color), label, value ? el("b", "", ` ${value}`) : null);
  return el("ul", "legend", items.map(entry));
}

/** Returns labelled figures, from an object that maps each label to its value. */
export function facts(values) {
  const entry = ([label, value]) => el("div", "", el("dt", "", label), el("dd", "", value));
  return el("dl", "facts", Object.entries(values).map(entry));
}

/** Returns a table. A column is its heading, its class, and a function from a row to its cell. */
export function table(columns, rows, className = "") {
  const headings = columns.map(([heading, kind]) => el("th", kind, heading));
  const line = (row, index) =>
    el("tr", "", columns.map(([, kind, cell]) => el("td", kind, cell(row, index))));
  const head = el("thead", "", el("tr", "", headings));
  return el("table", className, head, el("tbody", "", rows.map(line)));
}
