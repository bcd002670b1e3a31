// Draws the cells that pass the filters, and moves among them by keyboard.

const data = JSON.parse(document.getElementById("data").textContent);
const table = document.getElementById("grid");
const scroller = document.getElementById("scroll");
const outOfSight = document.getElementById("out-of-sight");
const LETTERS_IN_A_COLUMN = 4; // a longer heading stands upright
const STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

let buttons = []; // by row and column, with null in a gap

function add(parent, tag, text = "", properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }, properties));
}

function valueOf(cell, axis) {
  const place = data.axes.indexOf(axis);
  return data.values[place][cell.places[place]];
}

// It sorts as the suite lists the values.
function keyOf(cell, axes) {
  return axes.map((axis) => String(cell.places[data.axes.indexOf(axis)]).padStart(5, "0")).join();
}

// The cells that share each heading, in the order of the headings.
function grouped(cells, axes) {
  const groups = new Map();
  for (const cell of cells) {
    const key = keyOf(cell, axes);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(cell);
  }
  return [...groups.keys()].sort().map((key) => groups.get(key));
}

function addBreakable(parent, name) {
  for (const word of name.split(/(?<=_)/)) parent.append(word, document.createElement("wbr"));
}

function drawColumnHeadings(head, columns) {
  data.across.forEach((axis, level) => {
    const row = head.insertRow();
    addBreakable(add(row, "th", "", { className: "label axis" }), axis);
    const groups = grouped(columns, data.across.slice(0, level + 1));
    const cramped = groups.some((group) => valueOf(group[0], axis).length > group.length * LETTERS_IN_A_COLUMN);
    for (const group of groups) {
      const heading = add(row, "th", "", { scope: "col", colSpan: group.length });
      addBreakable(add(heading, "span", "", { className: cramped ? "upright" : "" }), valueOf(group[0], axis));
    }
  });
}

// Each axis that goes down gets the width of its longest value, or of the longest word of its name.
function labelWidths() {
  const widths = [];
  for (const axis of data.down) {
    const words = [...axis.split(/(?<=_)/), ...data.values[data.axes.indexOf(axis)]];
    widths.push(`${Math.max(...words.map((word) => word.length))}ch`);
  }
  return widths.join(" ");
}

function drawAxesDown(head, columns) {
  const row = head.insertRow();
  row.className = "down";
  const names = add(add(row, "th", "", { className: "label" }), "div");
  for (const axis of data.down) addBreakable(add(names, "span"), axis);
  add(row, "td", "", { colSpan: columns.length });
}

// A narrow screen has no room for a column for each axis. There a label names what is on, and leaves out what is off.
function briefLabel(cell) {
  const words = [];
  for (const axis of data.down) {
    const value = valueOf(cell, axis);
    if (value === "true") words.push(axis);
    else if (value !== "false" && value !== "none") words.push(/^(\d+|one|many)$/.test(value) ? `${axis}=${value}` : value);
  }
  return words.join(", ") || "all off";
}

function drawRowLabel(row, cell) {
  const label = add(row, "th", "", { scope: "row", className: "label" });
  const values = add(label, "div");
  for (const axis of data.down) add(values, "span", valueOf(cell, axis));
  if (data.down.length) addBreakable(add(label, "p"), briefLabel(cell));
}

function drawCell(place, cell, view) {
  const verdict = cell[view];
  const cured = verdict !== "match" && cell.after === "match";
  const words = `${cell.id}: ${verdict}${cured ? ", cured by a fix" : ""}${cell.asPredicted ? "" : ", not as predicted"}`;
  const button = add(place, "button", data.signs[verdict] + (cell.asPredicted ? "" : "!"), {
    className: `cell ${verdict}`,
    title: words,
    ariaLabel: words,
    tabIndex: -1,
  });
  button.classList.toggle("cured", cured);
  button.classList.toggle("surprise", !cell.asPredicted);
  button.dataset.cell = cell.index;
  return button;
}

// A phone draws no scroll bar, and the columns in sight may be just those that match.
function showOutOfSight() {
  const [label, ...places] = table.tBodies[0]?.rows[0].cells ?? [];
  const sides = places.map((place) => {
    const { x, width } = place.getBoundingClientRect();
    if (x + width / 2 < label.getBoundingClientRect().right) return "left";
    return x + width / 2 > scroller.getBoundingClientRect().right ? "right" : "";
  });
  const unseen = buttons.flatMap((row) => row.filter((button, column) => button && sides[column]));
  const failing = unseen.filter((button) => button.matches(".crash, .hang, .mismatch")).length;
  const words = `Scroll for ${unseen.length} more ${unseen.length === 1 ? "cell" : "cells"}, ${failing || "none"} failing`;
  outOfSight.textContent = `${sides.includes("left") ? "← " : ""}${words}${sides.includes("right") ? " →" : ""}`;
  outOfSight.classList.toggle("alarm", failing > 0);
  outOfSight.hidden = !unseen.length;
}

// Labels stick to the window. A grid that is wider than the window scrolls in a box, and they stick to that.
function fitGrid() {
  scroller.classList.toggle("boxed", table.offsetWidth > scroller.parentElement.clientWidth);
  scroller.style.setProperty("--label", `${table.querySelector("tbody th")?.offsetWidth ?? 0}px`);
  scroller.style.setProperty("--head", `${table.tHead?.offsetHeight ?? 0}px`);
  showOutOfSight();
}

function drawGrid(cells, view) {
  table.replaceChildren();
  buttons = [];
  if (!cells.length) return fitGrid();
  const columns = grouped(cells, data.across).map((group) => group[0]);
  const keys = columns.map((cell) => keyOf(cell, data.across));
  table.style.setProperty("--widths", labelWidths());
  drawColumnHeadings(table.createTHead(), columns);
  drawAxesDown(table.tHead, columns);
  const body = table.createTBody();
  for (const members of grouped(cells, data.down)) {
    const row = add(body, "tr");
    const byColumn = new Map(members.map((cell) => [keyOf(cell, data.across), cell]));
    drawRowLabel(row, members[0]);
    buttons.push([]);
    for (const key of keys) {
      const place = add(row, "td");
      buttons.at(-1).push(byColumn.has(key) ? drawCell(place, byColumn.get(key), view) : null);
    }
  }
  table.querySelector("button").tabIndex = 0;
  fitGrid();
}

function nearest(row, column) {
  for (let distance = 0; distance < row.length; distance++) {
    const found = row[column - distance] ?? row[column + distance];
    if (found) return found;
  }
}

// Up and down go to the nearest cell of the next row, so that gaps cut no cell off.
function destination(button, key) {
  const row = button.closest("tr").sectionRowIndex;
  const column = buttons[row].indexOf(button);
  const inRow = buttons[row].filter(Boolean);
  if (key === "Home" || key === "End") return inRow.at(key === "Home" ? 0 : -1);
  const [down, right] = STEPS[key];
  return down ? nearest(buttons[row + down] ?? [], column) : inRow[inRow.indexOf(button) + right];
}

table.addEventListener("keydown", (event) => {
  const moves = event.key in STEPS || event.key === "Home" || event.key === "End";
  if (!moves || event.altKey || event.metaKey) return; // with these, an arrow is Back or Forward
  event.preventDefault();
  const next = destination(event.target, event.key);
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest", inline: "nearest" });
});

// The grid is one tab stop: the cell that was last in focus.
table.addEventListener("focusin", (event) => {
  table.querySelector("[tabindex='0']").tabIndex = -1;
  event.target.tabIndex = 0;
});

scroller.addEventListener("scroll", showOutOfSight);
addEventListener("resize", fitGrid);
