// Every node is built here. Text only ever becomes a text node, so nothing that a user or a model writes is markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | (() => unknown)>} Attributes */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * The `input`, `textarea`, `select` or `output` with this id.
 * @param {string} id
 */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * An element. An attribute that is a function is a listener. False attributes and falsy children are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), reporting(value));
    else if (value !== false) element.setAttribute(name, String(value));
  }
  element.append(...children.flat().flatMap((child) => child || []));
  return element;
}

/**
 * Like `replaceChildren`, but a child that stays is never detached, so it keeps its focus and selection.
 * @param {HTMLElement} parent
 * @param {HTMLElement[]} children
 */
export function setChildren(parent, children) {
  const kept = new Set(/** @type {Element[]} */ (children));
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  for (const [index, child] of children.entries()) {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  }
}

/**
 * Makes a change that may remove or hide the focused control. The focus then goes to the control of the same name in
 * the view with the same `data-key`, or else to the message box, or in its absence to the page's title.
 * @param {() => void} change
 */
export function keepingFocus(change) {
  const before = document.activeElement;
  const key = before?.closest("[data-key]")?.getAttribute("data-key") ?? "";
  change();
  if (!before || before.checkVisibility()) return;
  /** @param {Element} control */
  const name = (control) => control.ariaLabel ?? control.textContent;
  const controls = document.querySelectorAll(`[data-key="${CSS.escape(key)}"] :is(button, textarea, select, summary)`);
  const twin = [...controls].find((control) => name(control) === name(before));
  const after = twin instanceof HTMLElement ? twin : byId(byId("composer").hidden ? "title" : "message");
  after.focus({ preventScroll: true });
  if (before instanceof HTMLTextAreaElement && twin instanceof HTMLTextAreaElement) {
    twin.setSelectionRange(before.selectionStart, before.selectionEnd);
  }
}

/** @type {Record<string, string>} */
const ICONS = {
  up: "M3 11h4v9H3zM7 11l4-8c2 0 3 1 3 3l-1 3h6c1.5 0 2.2 1 2 2.3L19.5 18c-.3 1.3-1 2-2.5 2H7",
  down: "M3 13h4V4H3zM7 13l4 8c2 0 3-1 3-3l-1-3h6c1.5 0 2.2-1 2-2.3L19.5 6c-.3-1.3-1-2-2.5-2H7",
  again: "M20 4v5h-5M19.5 9A8 8 0 1 0 20 13",
  back: "M15 6l-6 6 6 6",
  pen: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  bin: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  plus: "M12 5v14M5 12h14",
  menu: "M4 6h16M4 12h16M4 18h16",
  moon: "M20 14A8 8 0 1 1 10 4a6.5 6.5 0 0 0 10 10z",
  sliders: "M4 7h16M4 17h16M9 4v6M15 14v6",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1 3h6l1-3h5",
  columns: "M3 5h18v14H3zM12 5v14",
  curve: "M4 4v16h16M8 7c1 6 4 9 12 9",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
};

/** @param {string} name */
export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

/**
 * @param {string} name
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {Attributes} attributes
 */
export function iconButton(name, label, onclick, attributes = {}) {
  return el("button", { "aria-label": label, title: label, onclick, ...attributes }, icon(name));
}

/**
 * A table that scrolls sideways if it must, by keyboard too.
 * @param {string} label
 * @param {Child[][]} rows The first is the heading.
 */
export function table(label, [heading, ...body]) {
  /** @type {(tag: "th" | "td", cells: Child[]) => HTMLElement} */
  const row = (tag, cells) => el("tr", {}, ...cells.map((cell) => el(tag, {}, cell)));
  const rows = [row("th", heading), ...body.map((cells) => row("td", cells))];
  return el("div", { class: "table", role: "region", "aria-label": label, tabindex: 0 }, el("table", {}, rows));
}

/**
 * Browsers give the clipboard only to localhost and HTTPS.
 * @param {string} text
 */
export function copyButton(text) {
  const copy = () => navigator.clipboard.writeText(text).then(() => notify("Copied."));
  return navigator.clipboard && iconButton("copy", "Copy", copy);
}

let noticeTimer = 0;

/** @param {string} text */
export function notify(text, seconds = 2) {
  Object.assign(byId("notice"), { textContent: text, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").hidden = true), 1000 * seconds);
}

/**
 * Wraps an action so that its failure is shown to the user.
 * @template {unknown[]} Arguments
 * @param {(...values: Arguments) => unknown} action
 * @returns {(...values: Arguments) => Promise<void>}
 */
export function reporting(action) {
  return async (...values) => {
    try {
      await action(...values);
    } catch (error) {
      notify(messageOf(error), 8);
    }
  };
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Safari ends a composition before the Enter that confirms it, and marks that key only by its code.
 * @param {KeyboardEvent} event
 */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;
