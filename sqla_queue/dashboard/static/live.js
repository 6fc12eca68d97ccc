// Live updates. Every page works without them.
//
// An update never turns one job's or queue's control into another's, adds or removes no row while
// somebody is aiming, and a control that it has moved cannot be pressed for a moment.
"use strict";

const PAUSED = "sqla_queue.paused";
const PATIENCE_MS = 20000;
const REST_RATIO = 20; // a database that struggles is asked less often
const LONGEST_REST_MS = 60000;
const REACTION_MS = 1000; // from deciding on a press to making it
const TOUCH_MS = 8000; // a finger cannot be seen aiming, so a recent touch stands for that
const CONTROLS = "main :is(a[href], button, input[type=checkbox])";

let state = "live";
let readAt = Date.now();
let touchedAt = -Infinity;
let [asked, answered] = [0, 0];

const isPaused = () => sessionStorage.getItem(PAUSED) !== null;
const isProblem = () => document.querySelector("[data-problem]") !== null;

// What a node stands for. It is only ever updated from a node with the same identity.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  let name = node.getAttribute("id") ?? node.dataset.key;
  if (node.matches("tr, li")) name ??= node.querySelector("a")?.getAttribute("href");
  if (node.matches("a")) name = node.getAttribute("href");
  if (node.matches("button")) name = node.getAttribute("formaction") + node.value;
  if (node.matches("input")) name = node.name + (node.name === "once" ? "" : node.getAttribute("value"));
  if (node.matches("form")) name ??= [...node.querySelectorAll(":scope > input")].map(identity);
  return `${node.nodeName} ${name ?? ""}`;
}

// Changes `old` in place to match `fresh`, which keeps focus, ticks, typing and open <details>.
function morph(old, fresh) {
  // A form keeps its `once`, or an update between two clicks would make them two requests.
  if (old.isEqualNode(fresh) || old.name === "once") return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || name === "data-moved") continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const unmatched = Map.groupBy(old.childNodes, identity);
  const children = [...fresh.childNodes].map((child) => {
    const same = unmatched.get(identity(child))?.shift();
    if (same) morph(same, child);
    return same ?? child;
  });
  for (const gone of [...unmatched.values()].flat()) gone.remove();
  children.forEach((child, index) => {
    if (old.childNodes[index] !== child) old.insertBefore(child, old.childNodes[index] ?? null);
  });
}

function contains(box, x, y) {
  return box !== undefined && box.left <= x && x <= box.right && box.top <= y && y <= box.bottom;
}

// Makes a change to the page, and marks the controls that stand where they did not before.
function steadily(change) {
  const places = () => new Map(all(CONTROLS).map((each) => [each, each.getBoundingClientRect()]));
  const [before, focused] = [places(), document.activeElement];
  change();
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  for (const [control, box] of places()) {
    if (contains(before.get(control), box.x + box.width / 2, box.y + box.height / 2)) continue;
    clearTimeout(control.dataset.moved);
    control.dataset.moved = setTimeout(() => delete control.dataset.moved, REACTION_MS);
  }
}

function isAiming() {
  const pointed = matchMedia("(hover: hover)").matches && document.querySelector("#content :is(tr, li, form):hover");
  const focused = document.querySelector("#content :focus-visible");
  return Boolean(pointed || focused) || chosen.size > 0 || performance.now() - touchedAt < TOUCH_MS;
}

function mustHold(old, fresh) {
  const layout = (content) => [...content.querySelectorAll("tr, li, form, button, .notice")].map(identity).join("\n");
  return !getSelection().isCollapsed || (isAiming() && layout(old) !== layout(fresh));
}

function age() {
  const seconds = Math.max(0, Math.round((Date.now() - readAt) / 1000));
  if (seconds < 120) return `${seconds}s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)}m` : `${Math.round(seconds / 3600)}h`;
}

function showState() {
  const button = byId("live");
  button.dataset.state = isPaused() ? "paused" : state;
  button.textContent = { live: "Live", held: "Held", paused: "Paused", down: "Stale" }[button.dataset.state];
  button.disabled = button.dataset.state === "down"; // pausing would hide the end of the outage
  for (const label of all("[data-age]")) label.textContent = age();
}

function showOutage(what, why) {
  state = "down";
  steadily(() => {
    byId("outage").hidden = false;
    byId("outage-what").textContent = `${what}.`;
    byId("outage-why").textContent = why;
    // "3s ago" would be less true with every second.
    for (const time of all("#content time")) time.textContent = time.title;
  });
}

function showAnswer(response, page) {
  const [old, fresh, problem] = [byId("content"), page.getElementById("content"), page.querySelector("[data-problem]")];
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) {
    showOutage("You are no longer signed in", "Reload the page to sign in.");
  } else if (fresh === null) {
    showOutage("The dashboard does not answer", `Its server gave a ${response.status}. The queue itself may be fine.`);
  } else if (problem && !isProblem()) {
    showOutage(page.querySelector("h1").textContent, problem.textContent);
  } else if (response.status === 404 || (isProblem() && !problem)) {
    location.reload(); // the job has been discarded, or the database is back
  } else if (state !== "down" && mustHold(old, fresh)) {
    state = "held";
  } else {
    steadily(() => {
      byId("outage").hidden = true;
      morph(old, fresh);
      showChoice();
    });
    [state, readAt] = [problem ? "down" : "live", Date.now()];
  }
}

function showSilence(error) {
  if (error.name === "TimeoutError") {
    showOutage("The dashboard or its database is stuck", `No answer came within ${PATIENCE_MS / 1000}s.`);
  } else {
    showOutage("The dashboard does not answer", "It has stopped, or the network is down. The queue itself may be fine.");
  }
}

async function refresh() {
  if (document.hidden || isPaused()) return;
  const number = ++asked;
  const answer = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(PATIENCE_MS) })
    .then(async (response) => [response, new DOMParser().parseFromString(await response.text(), "text/html")])
    .catch((error) => error);
  if (number < answered || isPaused()) return; // a slow answer must not replace a later one
  answered = number;
  Array.isArray(answer) ? showAnswer(...answer) : showSilence(answer);
  showState();
}

function switchLive() {
  if (isPaused()) sessionStorage.removeItem(PAUSED);
  else sessionStorage.setItem(PAUSED, "");
  showState();
  refresh();
}

// The styles let a press pass through a control that has just moved. This says why.
function notePress({ pointerType, clientX, clientY }) {
  if (pointerType !== "mouse") touchedAt = performance.now();
  byId("missed").hidden = !all("[data-moved]").some((each) => contains(each.getBoundingClientRect(), clientX, clientY));
}

document.addEventListener("DOMContentLoaded", async () => {
  const live = byId("live");
  if (live === null) return;
  live.addEventListener("click", switchLive);
  document.addEventListener("pointerdown", notePress);
  document.addEventListener("visibilitychange", refresh);
  if (isProblem()) state = "down";
  showState();
  setInterval(showState, 1000);
  for (let took = 0; ; ) {
    const rest = Math.min(Math.max(live.dataset.seconds * 1000, took * REST_RATIO), LONGEST_REST_MS);
    await new Promise((resolve) => setTimeout(resolve, rest));
    const started = performance.now();
    await refresh();
    took = performance.now() - started;
  }
});
