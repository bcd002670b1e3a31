// The address holds the filters and the open cell. The page always shows what it says, so reload, Back and links work.

const filters = document.getElementById("filters");
const dialog = document.getElementById("detail");
const panel = document.getElementById("panel");
const cells = data.cells.map(([id, places, before, after, bugs, asPredicted], index) => {
  return { id, places, before, after, bugs, asPredicted, index };
});

let drawnFor = null; // the filters of the grid as it stands
let openCell = null;

function address() {
  return new URLSearchParams(location.hash.slice(1));
}

function addressWith(name, value, wanted = address()) {
  if (value) wanted.set(name, value);
  else wanted.delete(name);
  return wanted;
}

// Each entry of the history that this page has shown gets a state, so one without is a link from outside.
function go(wanted, state = {}) {
  if (String(wanted) !== String(address())) history.pushState(state, "", `#${wanted}`);
  show();
}

function replaceAddress(wanted) {
  history.replaceState(history.state, "", `#${wanted}`);
  show();
}

// The dialog takes one entry of the history, whichever cells it shows, and closing it gives that entry back.
function goToCell(id) {
  if (openCell) replaceAddress(addressWith("cell", id));
  else go(addressWith("cell", id), { openedHere: true });
}

function leaveCell() {
  if (history.state?.openedHere) history.back();
  else replaceAddress(addressWith("cell", ""));
}

// The focus goes along, so that the next key acts on what is now in sight.
function goToGrid() {
  const first = table.querySelector("[tabindex='0']") ?? filters.elements[0];
  document.getElementById("cells").scrollIntoView();
  first.focus({ preventScroll: true });
  first.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function passes(cell, name, value, view) {
  if (!value || name === "view") return true;
  if (name === "bug") return cell.bugs.includes(value);
  if (name === "verdict") return value === "surprise" ? !cell.asPredicted : cell[view] === value;
  return valueOf(cell, name) === value;
}

// What fails comes first.
function tally(shown, view) {
  const parts = [];
  for (const verdict of ["crash", "hang", "mismatch", "inconclusive", "match", "unsupported"]) {
    const number = shown.filter((cell) => cell[view] === verdict).length;
    if (number) parts.push(`${number} ${verdict}`);
  }
  if (!parts.length) return "No cell passes these filters.";
  return `${shown.length} of ${cells.length} cells${view === "after" ? ", after the fixes" : ""}: ${parts.join(", ")}`;
}

function showFilters(wanted) {
  for (const select of filters.elements) {
    select.value = wanted.get(select.name) ?? "";
    if (select.selectedIndex < 0) select.value = "";
  }
  const chosen = [...new FormData(filters)];
  if (JSON.stringify(chosen) === drawnFor) return;
  drawnFor = JSON.stringify(chosen);
  const view = filters.elements.view?.value || "before";
  const shown = cells.filter((cell) => chosen.every(([name, value]) => passes(cell, name, value, view)));
  document.getElementById("shown").textContent = tally(shown, view);
  document.getElementById("clear").hidden = chosen.every(([, value]) => !value);
  drawGrid(shown, view);
}

// A link may have been made for another run's page.
function showIgnored(wanted, cell) {
  const ignored = [];
  for (const [name, value] of wanted) {
    const applied = name === "cell" ? cell : filters.elements.namedItem(name)?.value === value;
    if (!applied) ignored.push(`${name}=${value}`);
  }
  const notice = `The address asks for ${ignored.join(" and ")}, which this page does not offer, so that is ignored.`;
  document.getElementById("ignored").textContent = ignored.length ? notice : "";
}

// The panels were escaped when the page was written, like the rest of it.
async function panelOf(cell) {
  const packed = atob(data.bundles[Math.floor(cell.index / data.bundleSize)]);
  const bytes = new Blob([Uint8Array.from(packed, (letter) => letter.charCodeAt(0))]);
  const { lines, panels } = await new Response(bytes.stream().pipeThrough(new DecompressionStream("gzip"))).json();
  return panels[cell.index % data.bundleSize].map((number) => lines[number]).join("\n");
}

async function showCell(cell) {
  if (cell === openCell) return;
  const closed = openCell;
  openCell = cell;
  if (!cell) {
    dialog.close();
    table.querySelector(`[data-cell="${closed.index}"]`)?.focus();
    return;
  }
  const content = await panelOf(cell);
  if (cell !== openCell) return; // the address has moved on meanwhile
  panel.innerHTML = content;
  if (!dialog.open) dialog.showModal();
  panel.focus(); // so that the arrow keys scroll it
  panel.scrollTop = 0;
  scrollTracebacks(dialog);
}

function show() {
  const wanted = address();
  const id = wanted.get("cell");
  const cell = cells.find((candidate) => candidate.id === id) ?? null;
  showFilters(wanted);
  showIgnored(wanted, cell);
  showCell(cell);
  document.getElementById("link").textContent = location.href;
}

// After Back or a reload, the browser returns to where the reader was. Only a new link needs to be led to its result.
function arrive() {
  show();
  if (history.state) return;
  history.replaceState({}, "");
  if (location.hash) goToGrid();
}

filters.addEventListener("change", (event) => go(addressWith(event.target.name, event.target.value)));

dialog.addEventListener("close", () => {
  if (openCell && !dialog.open) leaveCell();
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-cell]");
  const link = event.target.closest("a[href^='#']");
  if (button) goToCell(cells[button.dataset.cell].id);
  if (link && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    const wanted = new URLSearchParams(link.hash.slice(1));
    const id = wanted.get("cell");
    go(addressWith("cell", "", wanted));
    goToGrid();
    if (id) goToCell(id);
  }
});

addEventListener("popstate", arrive);
addEventListener("pageshow", show); // after Back, once the browser has put its own idea of the form back
arrive();
