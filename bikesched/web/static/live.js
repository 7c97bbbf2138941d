// Every page works without this. It adds the "/" shortcut, keeps the part marked data-live up to date, and says how
// old a page is when it is not.

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.ctrlKey && !event.metaKey && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.getElementById("find")?.focus();
  }
});

const PAUSE_FACTOR = 50; // pause this many times as long as an update took, so that a slow page is fetched less often
const LONGEST_PAUSE = 30_000;
const UPDATE_TIMEOUT = 10_000;
const OLD_AFTER = LONGEST_PAUSE + UPDATE_TIMEOUT;

const liveSwitch = document.getElementById("live-switch");
const stale = document.getElementById("stale");
const live = () => document.querySelector("[data-live]");
let updatedAt = Date.now();
let failure = "";

// Only nodes with the same key are merged, so that a focused link or button never comes to mean something else.
function keyOf(node) {
  const names = node instanceof Element ? ["id", "data-key", "href", "action", "name"] : [];
  return JSON.stringify([node.nodeName, ...names.map((name) => node.getAttribute(name))]);
}

// Change only what differs, which keeps the focus, selected text, open details and what has been typed.
function merge(shown, fresh) {
  if (!(shown instanceof Element)) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
  } else if (!shown.matches("input, select, textarea")) {
    for (const name of shown.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    mergeChildren(shown, fresh);
  }
  return shown;
}

function mergeChildren(shown, fresh) {
  const unmatched = Map.groupBy(shown.childNodes, keyOf);
  const children = [...fresh.childNodes].map((node) => {
    const match = unmatched.get(keyOf(node))?.shift();
    return match ? merge(match, node) : node;
  });
  for (const node of [...unmatched.values()].flat()) node.remove();
  let next = shown.firstChild;
  for (const node of children) {
    // Moving a node takes away its focus and selection, so move those that are in its way instead.
    while (node !== next && inUse(node)) {
      next = next.nextSibling;
      shown.append(next.previousSibling);
    }
    if (node === next) next = next.nextSibling;
    else shown.insertBefore(node, next);
  }
}

const inUse = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);

// Returns why the page could not be updated, or nothing if it was.
async function update() {
  let text;
  try {
    const address = location.origin + location.pathname + location.search;
    text = await (await fetch(address, { signal: AbortSignal.timeout(UPDATE_TIMEOUT) })).text();
  } catch {
    return "the server does not answer";
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  const fresh = page.querySelector("[data-part]");
  if (!fresh) return page.querySelector("[role=alert]")?.textContent ?? "the server sent another page";
  merge(live(), fresh);
  updatedAt = Date.now();
  return "";
}

function showAge() {
  const seconds = Math.round((Date.now() - updatedAt) / 1000);
  const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  stale.hidden = !failure && seconds * 1000 < OLD_AFTER;
  stale.classList.toggle("failed", Boolean(failure));
  stale.textContent = `This page is ${age} old.${failure && ` It cannot be updated: ${failure}`}`;
}

async function keepLive() {
  liveSwitch.hidden = false;
  let took = 0;
  while (live()) {
    const pause = Math.max(live().dataset.live * 1000, Math.min(took * PAUSE_FACTOR, LONGEST_PAUSE));
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden || !liveSwitch.control.checked) continue;
    const started = performance.now();
    failure = await update();
    took = failure ? 0 : performance.now() - started;
    showAge();
  }
  liveSwitch.hidden = true;
}

if (stale) setInterval(showAge, 1000);
if (live()) keepLive();
