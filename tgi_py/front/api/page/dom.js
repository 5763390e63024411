// Helpers for making and finding elements.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function quietButton(label, onclick) {
  return make("button", { type: "button", className: "quiet", onclick }, label);
}

export function percent(fraction) {
  return fraction < 0.0005 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`;
}

/** A name and a figure, over a bar that fills `fraction` of the row. */
export function bar(name, figure, fraction) {
  const row = make("div", { className: "bar" }, make("span", {}, name), make("span", {}, figure));
  row.style.setProperty("--share", `${100 * Math.max(fraction, 0)}%`);
  return row;
}
