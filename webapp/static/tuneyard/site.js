// Behaviour that markup alone cannot give. Listeners sit on the document, so fragments swapped in by htmx need no set-up.
"use strict";

function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });
}

// A model takes a while to upload, and a second click would submit it twice.
on("submit", "form[method=post]", (form, event) => {
  const question = event.submitter?.dataset.confirm;
  if (form.ariaBusy || (question && !confirm(question))) event.preventDefault();
  else form.ariaBusy = "true";
});
function releaseForms() {
  for (const form of document.forms) form.ariaBusy = null;
}
addEventListener("pageshow", releaseForms);
on("input", "form", releaseForms);

on("change", "form[data-autosubmit]", (form) => form.requestSubmit());

on("click", "[data-copy]", async (button) => {
  const text = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(text);
  // Pages served over plain HTTP have no clipboard; the text is left selected for the keyboard.
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(text.textContent);
  button.textContent = "Copied";
});

on("click", "[data-switch-theme]", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  document.cookie = `theme=${root.dataset.theme}; path=/; max-age=31536000; samesite=lax`;
});

// The file wins over the editor, so whichever was touched last empties the other.
on("input", "textarea.editor", (editor) => {
  if (editor.form.elements.file) editor.form.elements.file.value = "";
});
on("change", "input[name=file]", (input) => {
  if (input.files.length && input.form.elements.source) input.form.elements.source.value = "";
});

// The preview of a new run reads scripts only: a model is too large to send twice.
on("htmx:confirm", "#preview", (preview, event) => {
  if (preview.closest("form").elements.file.files[0]?.size > 2 ** 20) {
    event.preventDefault();
    preview.replaceChildren();
  }
});

// A script's own target and trials fill in the fields that the user has not set.
on("input", "[data-prefills]", (group) => (group.dataset.touched = "true"));
on("htmx:afterSwap", "#preview", (preview) => {
  const { target, trials } = preview.querySelector("[data-suggestion]")?.dataset ?? {};
  const form = preview.closest("form");
  const untouched = (name) => form.querySelector(`[data-prefills=${name}]:not([data-touched])`);
  if (trials && untouched("budget")) form.elements.trials.value = trials;
  if (target && untouched("target")) {
    const boxes = [...form.querySelectorAll("input[name=targets]")];
    boxes.forEach((box) => (box.checked = box.value === target));
    form.elements.target.value = boxes.some((box) => box.checked) ? "" : target;
  }
});

// A fix in the preview fills in its options, and the script is read again.
on("click", "[data-fills]", (button) => {
  for (const [name, value] of Object.entries(JSON.parse(button.dataset.fills))) {
    const field = button.form.elements[name];
    if (!field) continue;
    if (field.type !== "file") field.value = value;
    field.closest("details")?.setAttribute("open", "");
    field.focus();
  }
  htmx.trigger("#preview", "fixed");
});

on("htmx:configRequest", "#knobs", (form, { detail }) => {
  detail.parameters.changed = detail.triggeringEvent.target.name;
});

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) if (menu !== except) menu.open = false;
}
document.addEventListener("click", (event) => closeMenus(event.target.closest(".menu")));
document.addEventListener("keydown", (event) => event.key === "Escape" && closeMenus());

// Linked lines: each names the source line and the loop IR line that it came from.
function reveal(line) {
  const listing = line.closest(".listing");
  const top = line.offsetTop - listing.scrollTop;
  if (top < 0 || top > listing.clientHeight - line.offsetHeight) {
    listing.scrollTop = line.offsetTop - listing.clientHeight / 3;
  }
}

function link(line) {
  for (const old of document.querySelectorAll(".line.linked")) old.classList.remove("linked");
  line.classList.add("linked");
  for (const listing of document.querySelectorAll(".listing")) {
    if (listing.contains(line)) continue;
    const key = ["ir", "source"].find((name) => line.dataset[name] && listing.querySelector(`[data-${name}]`));
    const partners = key ? listing.querySelectorAll(`[data-${key}="${line.dataset[key]}"]`) : [];
    partners.forEach((partner) => partner.classList.add("linked"));
    if (partners.length) reveal(partners[0]);
  }
}
on("click", ".line", link);

on("click", ".line > .discuss", (button) => {
  const line = button.parentElement;
  const form = document.getElementById("line-comment");
  form.elements.line.value = line.dataset.ir;
  form.elements.quote.value = line.querySelector("code").textContent.trim();
  form.hidden = false;
  line.after(form);
  form.elements.text.focus();
});
on("reset", "#line-comment", (form) => (form.hidden = true));

function followAddress() {
  const target = location.hash && document.getElementById(location.hash.slice(1));
  if (target && target.matches(".line")) link(target);
  else document.querySelectorAll(".listing").forEach((listing) => {
    const marked = listing.querySelector(".line.marked");
    if (marked) reveal(marked);
  });
}
addEventListener("DOMContentLoaded", followAddress);
addEventListener("hashchange", followAddress);

// The Model tab's drawing scrolls within its panel, and starts at the chosen node or the opened block.
addEventListener("DOMContentLoaded", () => {
  const pane = document.querySelector(".drawing");
  const box = pane?.querySelector("[data-reveal]") ?? pane?.querySelector(".box");
  if (!box) return;
  const [outer, inner] = [pane.getBoundingClientRect(), box.getBoundingClientRect()];
  pane.scrollBy(inner.x + inner.width / 2 - outer.x - outer.width / 2, inner.y - outer.y - outer.height / 3);
});
// Following the address's fragment clears the focus, so this waits until that is done.
addEventListener("load", () => {
  if (location.hash === "#graph") document.querySelector(".drawing [data-reveal]")?.focus({ preventScroll: true });
});

// Polling leaves a hidden tab alone, and must not pull anything from under the user's hands.
on("htmx:beforeRequest", "[data-live]", (live, event) => document.hidden && event.preventDefault());

const FOCUSABLE = "a[href], button, summary, input:not([type=hidden])";
let restore = () => {};
on("htmx:beforeSwap", "[data-live]", (live, event) => {
  const selection = getSelection();
  const selecting = !selection.isCollapsed && live.contains(selection.anchorNode);
  if (selecting || live.matches(":active") || live.querySelector(".menu[open], input:checked")) {
    event.detail.shouldSwap = false;
    return;
  }
  const parent = live.parentElement;
  const focused = [...parent.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const scrolled = [...parent.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
  restore = () => {
    parent.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
    parent.querySelectorAll(".scroll").forEach((table, index) => (table.scrollLeft = scrolled[index] ?? 0));
    restore = () => {};
  };
});
document.addEventListener("htmx:afterSwap", () => restore());

// htmx drops failed responses silently.
function showTrouble(text) {
  const notice = document.getElementById("trouble");
  notice.textContent = text;
  notice.hidden = !text;
}
document.addEventListener("htmx:afterRequest", ({ detail }) => {
  if (detail.successful) showTrouble("");
});
document.addEventListener("htmx:sendError", () => showTrouble("The server cannot be reached. This page may be out of date."));
document.addEventListener("htmx:responseError", ({ detail }) => {
  showTrouble(`The server answered ${detail.xhr.status} ${detail.xhr.statusText}. Reload the page to try again.`);
});
