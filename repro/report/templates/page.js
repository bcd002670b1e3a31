"use strict";

const filters = document.getElementById("filters");
const dialog = document.getElementById("detail");

function detailOf(button) {
  return document.getElementById(`cell-${button.dataset.cell}`);
}

// Neighbouring headings of one group become one, across the columns that are still shown.
function layOutHeadings(table, shownColumns) {
  for (const row of table.tHead.rows) {
    let first = null;
    for (const heading of row.querySelectorAll("[data-column]")) {
      heading.colSpan = 1;
      heading.hidden = !shownColumns.has(heading.dataset.column);
      if (heading.hidden) continue;
      if (first && first.dataset.group === heading.dataset.group) {
        first.colSpan += 1;
        heading.hidden = true;
      } else {
        first = heading;
      }
    }
  }
}

function applyFilters() {
  const wanted = [...new FormData(filters)].filter(([, value]) => value);
  for (const table of document.querySelectorAll("table.grid")) {
    const cells = [...table.querySelectorAll("button.cell")];
    for (const cell of cells) {
      const settings = JSON.parse(detailOf(cell).dataset.settings);
      cell.hidden = !wanted.every(([axis, value]) => settings[axis] === value);
    }
    const shown = cells.filter((cell) => !cell.hidden);
    const columns = new Set(shown.map((cell) => cell.parentElement.dataset.column));
    for (const row of table.tBodies[0].rows) row.hidden = !row.querySelector("button:not([hidden])");
    for (const place of table.querySelectorAll("td")) place.hidden = !columns.has(place.dataset.column);
    layOutHeadings(table, columns);
    document.getElementById("shown").textContent = `${shown.length} of ${cells.length} cells`;
  }
}

if (filters) {
  filters.addEventListener("change", applyFilters);
  applyFilters();
  document.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-cell]");
    if (!button) return;
    dialog.lastElementChild.replaceChildren(detailOf(button).content.cloneNode(true));
    dialog.showModal();
    dialog.scrollTop = 0;
    // A traceback ends with what matters.
    for (const text of dialog.querySelectorAll("details pre")) text.scrollTop = text.scrollHeight;
  });
}
