// Every page works without this. It adds the "/" shortcut, and keeps the part marked data-live up to date.

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.ctrlKey && !event.metaKey && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    document.getElementById("find")?.focus();
  }
});

const PAUSE_FACTOR = 50; // pause this many times as long as an update took, so that a slow page is fetched less often
const liveSwitch = document.getElementById("live-switch");
const live = () => document.querySelector("[data-live]");

// Replacing the part would take away the focus, the selection or a choice that is half made.
const inUse = (part) =>
  part.querySelector(":focus-visible, :active, select:focus, option:checked:not(:first-child)") ||
  !getSelection().isCollapsed;

async function update(part) {
  const response = await fetch(location.origin + location.pathname + location.search);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("[data-part]");
  if (inUse(part)) return;
  for (const { id } of part.querySelectorAll("details[open]")) page.getElementById(id)?.setAttribute("open", "");
  part.replaceWith(fresh);
}

async function keepLive() {
  liveSwitch.hidden = false;
  let took = 0;
  while (live()) {
    const pause = Math.max(live().dataset.live * 1000, Math.min(took * PAUSE_FACTOR, 30_000));
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden || !liveSwitch.control.checked || inUse(live())) continue;
    const started = performance.now();
    document.getElementById("stale").hidden = await update(live()).then(() => true, () => false);
    took = performance.now() - started;
  }
  liveSwitch.hidden = true;
}

if (live()) keepLive();
