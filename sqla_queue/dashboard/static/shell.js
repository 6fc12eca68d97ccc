// The theme switch, and what the other scripts share. Every page works without scripts.
"use strict";

const root = document.documentElement;
const THEME = "sqla_queue.theme";
const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

// This runs before the first paint, so that a chosen theme never flashes.
root.dataset.theme = localStorage.getItem(THEME) ?? "";
root.classList.add("scripted");

// Neither the token nor the notice of the last change belongs in a bookmark or a reload.
const address = new URL(location.href);
const passing = ["token", "did"].filter((name) => address.searchParams.has(name));
for (const name of passing) address.searchParams.delete(name);
if (passing.length) history.replaceState(null, "", address);

function switchTheme() {
  const isDark = getComputedStyle(root).colorScheme === "dark";
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

document.addEventListener("DOMContentLoaded", () => byId("theme").addEventListener("click", switchTheme));

// A page that Back takes from the browser's memory has old figures, and forms that were used.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

// The next page may load between the clicks of a double click, with Resume where Pause was.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form button")) event.preventDefault();
});
